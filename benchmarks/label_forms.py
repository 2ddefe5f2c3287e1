"""Writers of the same boxes in each label format, for the tests and the reader benchmarks.

Each writer takes a directory and a list of (file name, [Label]) for 640x480 images, and returns
the path that a user would give as --labels. Classes are numbered in alphabetical order.
"""

import csv
import json
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

WIDTH, HEIGHT = 640, 480


def write_coco(directory, images):
    names = _list_class_names(images)
    document = {
        'images': [
            {'id': entry_id, 'file_name': name, 'width': WIDTH, 'height': HEIGHT}
            for entry_id, (name, _) in enumerate(images, 1)
        ],
        'categories': [{'id': entry_id, 'name': name} for entry_id, name in enumerate(names, 1)],
        'annotations': [
            {
                'id': 1000 * entry_id + index,
                'image_id': entry_id,
                'category_id': names.index(label.name) + 1,
                'bbox': label.box,
                'area': label.box.w * label.box.h,
                'iscrowd': int(label.ignore),
            }
            for entry_id, (_, labels) in enumerate(images, 1)
            for index, label in enumerate(labels)
        ],
    }
    return _write_text(directory / 'coco.json', json.dumps(document))


def write_voc(directory, images):
    for name, labels in images:
        root = _add_children(Element('annotation'), filename=name)
        _add_children(SubElement(root, 'size'), width=WIDTH, height=HEIGHT)
        for label in labels:
            node = _add_children(
                SubElement(root, 'object'), name=label.name, difficult=int(label.ignore)
            )
            coordinates = zip(('xmin', 'ymin', 'xmax', 'ymax'), _get_corners(label), strict=True)
            _add_children(SubElement(node, 'bndbox'), **dict(coordinates))
        _write_xml(directory / Path(name).with_suffix('.xml'), root)
    return directory


def write_yolo(directory, images):
    """The format cannot mark a box as ignored."""
    names = _list_class_names(images)
    _write_text(directory / 'classes.txt', '\n'.join(names))
    for name, labels in images:
        rows = [
            f'{names.index(label.name)} {(x + w / 2) / WIDTH:.6f} {(y + h / 2) / HEIGHT:.6f} '
            f'{w / WIDTH:.6f} {h / HEIGHT:.6f}\n'
            for label in labels
            for x, y, w, h in [label.box]
        ]
        _write_text(directory / 'labels' / Path(name).with_suffix('.txt'), ''.join(rows))
    return directory


def write_cvat(directory, images):
    root = Element('annotations')
    for name, labels in images:
        image = SubElement(root, 'image', name=name, width=str(WIDTH), height=str(HEIGHT))
        for label in labels:
            _add_cvat_box(image, label, label=label.name)
    return _write_xml(directory / 'annotations.xml', root)


def write_cvat_video(directory, images):
    root = Element('annotations')
    _add_children(SubElement(SubElement(root, 'meta'), 'task'), size=len(images))
    for frame, (_, labels) in enumerate(images):
        for label in labels:
            track = SubElement(root, 'track', label=label.name)
            _add_cvat_box(track, label, frame=str(frame), outside='0')
            _add_cvat_box(track, label, frame=str(frame + 1), outside='1')
    return _write_xml(directory / 'annotations.xml', root)


def write_labelme(directory, images):
    for name, labels in images:
        shapes = [
            {
                'label': label.name,
                'points': [_get_corners(label)[:2], _get_corners(label)[2:]],
                'shape_type': 'rectangle',
                'flags': {'difficult': label.ignore},
            }
            for label in labels
        ]
        document = {'shapes': shapes, 'imagePath': name, 'imageWidth': WIDTH, 'imageHeight': HEIGHT}
        _write_text(directory / Path(name).with_suffix('.json'), json.dumps(document))
    return directory


def write_label_studio(directory, images):
    tasks = []
    for name, labels in images:
        results = []
        for entry_id, label in enumerate(labels):
            percentages = (100 * a / b for a, b in zip(label.box, (WIDTH, HEIGHT) * 2, strict=True))
            box = dict(zip(('x', 'y', 'width', 'height'), percentages, strict=True))
            region = {'id': str(entry_id), 'original_width': WIDTH, 'original_height': HEIGHT}
            results.append({**region, 'value': {**box, 'rectanglelabels': [label.name]}})
            if label.ignore:
                results.append({**region, 'value': {**box, 'choices': ['Ignore']}})
        image = f'/data/upload/1/0a1b2c3d-{name}'
        tasks.append({'data': {'image': image}, 'annotations': [{'result': results}]})
    return _write_text(directory / 'project.json', json.dumps(tasks))


def write_mot(directory, images):
    names = _list_class_names(images)
    rows = [
        [frame, entry_id, *label.box, int(not label.ignore), names.index(label.name) + 1, 1]
        for frame, (_, labels) in enumerate(images, 1)
        for entry_id, label in enumerate(labels, 1)
    ]
    _write_text(directory / 'gt/gt.txt', '\n'.join(','.join(map(str, row)) for row in rows))
    _write_text(directory / 'gt/labels.txt', '\n'.join(names))
    _write_text(directory / 'seqinfo.ini', f'[Sequence]\nseqLength={len(images)}\n')
    return directory


def write_table(directory, images):
    path = _write_text(directory / 'boxes.csv', '')
    with path.open('w', encoding='utf-8', newline='') as file:
        writer = csv.writer(file)
        writer.writerow(['filename', 'label', 'xmin', 'ymin', 'xmax', 'ymax', 'ignore'])
        for name, labels in images:
            rows = [[name, label.name, *_get_corners(label), int(label.ignore)] for label in labels]
            writer.writerows(rows or [[name]])
    return path


LABEL_WRITERS = {
    writer.__name__.removeprefix('write_'): writer
    for writer in (
        write_coco,
        write_voc,
        write_yolo,
        write_cvat,
        write_cvat_video,
        write_labelme,
        write_label_studio,
        write_mot,
        write_table,
    )
}


def _list_class_names(images):
    return sorted({label.name for _, labels in images for label in labels})


def _get_corners(label):
    x, y, w, h = label.box
    return x, y, x + w, y + h


def _add_cvat_box(parent, label, /, **fields):
    coordinates = dict(
        zip(('xtl', 'ytl', 'xbr', 'ybr'), map(str, _get_corners(label)), strict=True)
    )
    box = SubElement(parent, 'box', coordinates, **fields)
    SubElement(box, 'attribute', name='difficult').text = str(label.ignore).lower()


def _add_children(node, **texts):
    for tag, text in texts.items():
        SubElement(node, tag).text = str(text)
    return node


def _write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding='utf-8')
    return path


def _write_xml(path, root):
    ElementTree(root).write(_write_text(path, ''), encoding='utf-8')
    return path
