"""Train the ready models again, with bundles: a cascade would contain pretrained weights.

scripts/run python scripts/make_models.py TASKS

TASKS holds a directory for each task, with COCO files train.json and test.json. Afterwards,
`benchmarks/run.py accuracy ready-models` updates their AP in docs/benchmarks.md.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import hb_detector
from hb_detector.model.model import CROPS_SUFFIX

MODEL_DIRECTORY = Path(__file__).resolve().parents[1] / 'models'
ETHZ = 'ETHZ Shape Classes 1.2, by Ferrari, Tuytelaars and Van Gool'
SOURCES = {
    'bottle': ('ethz-bottle-0', ETHZ),
    'car': ('sysu-car', 'SYSU-Shapes, by Lin, Wang, Yang and Lai'),
    'horse': ('horses-0', 'INRIA Horses, by Ferrari and Jurie'),
    'mug': ('ethz-mug-0', ETHZ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('tasks', type=Path)
    task_directory = parser.parse_args().tasks
    for name, (task, credit) in SOURCES.items():
        model = hb_detector.learn(task_directory / task / 'train.json', method='bundles')
        path = MODEL_DIRECTORY / f'{name}.hbm'
        record = {**model.record, 'source': task, 'credit': credit}
        path.unlink(missing_ok=True)  # git has the backup
        replace(model, record=record).save(path)
        Path(f'{path}{CROPS_SUFFIX}').unlink()  # the data sets' images may not be distributed
        print(f'Wrote {path}')


if __name__ == '__main__':
    main()
