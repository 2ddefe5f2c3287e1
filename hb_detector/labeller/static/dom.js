// DOM helpers. User-supplied text enters the page only as text nodes.

export const $ = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function createSvgElement(tag, attributes = {}, ...children) {
  const element = document.createElementNS('http://www.w3.org/2000/svg', tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// Replacing equal text would clear the user's text selection.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// Leave a field alone while the user is typing in it.
export function setValue(field, value) {
  if (document.activeElement !== field) field.value = value;
}

export const formatCount = (count, noun, plural = `${noun}s`) => `${count} ${count === 1 ? noun : plural}`;

export const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

// Golden-angle steps keep any number of hues distinct.
export const getIndexColour = (index) => `hsl(${(index * 137.5) % 360} 90% 65%)`;

export function getClassColour(classId) {
  return getIndexColour([...classId].reduce((hash, character) => (hash * 31 + character.codePointAt(0)) % 997, 0));
}

let hideTimer;

export function showMessage(text, isError = false) {
  Object.assign($('message'), { textContent: text, hidden: !text, className: isError ? 'failed' : '' });
  clearTimeout(hideTimer);
  hideTimer = setTimeout(() => ($('message').hidden = true), isError ? 12000 : 6000);
}

export const showError = (error) => showMessage(error.message, true);
