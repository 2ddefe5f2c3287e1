// A row of the class list or the box list.

import { createElement, getClassColour } from './dom.js';

// `buttons` maps each button's text to its handler.
export function createRow({ class_id: classId, name, note, isSelected }, onclick, buttons) {
  const swatch = createElement('i');
  swatch.style.color = getClassColour(classId);
  const row = createElement('li', { className: isSelected ? 'selected' : '', title: `${name}: ${note}`, onclick });
  row.append(swatch, createElement('span', {}, name), createElement('small', {}, note));
  for (const [text, handler] of Object.entries(buttons)) {
    const onButtonClick = (event) => {
      event.stopPropagation();
      handler();
    };
    row.append(createElement('button', { onclick: onButtonClick }, text));
  }
  return row;
}
