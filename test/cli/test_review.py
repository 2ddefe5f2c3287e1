"""`evaluate` lists its failures, uses the label page's edits, and passes no gate on a non-test."""

import json
import shlex
import shutil
from dataclasses import replace

import pytest
from label_forms import write_coco

from hb_detector import Box, Label
from hb_detector.core.settings import TrainingSettings
from hb_detector.demo.dataset import render_frames
from hb_detector.labeller.document import Annotation, Change
from hb_detector.model.fingerprints import RECORD_KEY
from hb_detector.sources.image_files import write_image
from hb_detector.sources.spec import SourceSpec, open_source

pytest.importorskip('flask')

from hb_detector.labeller.server import open_session

DIRECTORY = "Bob's images"


@pytest.fixture(scope='module')
def examples():
    return list(render_frames(3, seed=5))


@pytest.fixture
def label_path(examples, tmp_path):
    """Image 1 is right, image 2 lacks its label, and image 3 has a label on the background."""
    labels = [examples[0].labels, (), (*examples[2].labels, Label(Box(0, 0, 90, 90), 'teapot'))]
    for number, example in enumerate(examples, 1):
        write_image(tmp_path / DIRECTORY / f'{number}.png', example.image)
    return write_coco(tmp_path / DIRECTORY, [(f'{n}.png', x) for n, x in enumerate(labels, 1)])


@pytest.fixture
def run_evaluate(run_cli, model_path):
    def read_summary(*arguments):
        exit_code, output, errors = run_cli('evaluate', model_path, '--json', *arguments)
        assert exit_code == 0, errors
        return json.loads(output)

    return read_summary


def add_box_in_page(spec, box, status='drawn'):
    with open_session(spec, None, None, TrainingSettings()) as session:
        session.store.apply_changes(
            [
                Change('empty_frames', 2, True, None),
                Change('boxes', 9, None, Annotation(2, 'teapot', box, status)),
            ]
        )


def test_every_failure_is_listed_with_the_review_command(
    run_cli, run_evaluate, model_path, label_path, tmp_path
):
    (source,) = run_evaluate(DIRECTORY, '--report', 'r.html', '--min-size', 40)['sources']
    assert (source['false_positive_frames'], source['false_positive_files']) == (
        [[2, 2]],
        ['2.png'],
    )
    assert (source['false_negative_frames'], source['false_negative_files']) == (
        [[3, 3]],
        ['3.png'],
    )
    flags = ['--model', str(model_path), '--min-size', '40.0', '--frames', '2-3']
    assert shlex.split(source['review_command']) == ['hb-detector', 'label', DIRECTORY, *flags]
    report = (tmp_path / 'r.html').read_text('utf-8')
    assert 'False positives in 1 frame:</b> 2.png' in report and '--frames 2-3' in report
    assert report.count('class="card case"') == 2  # none from below the threshold
    assert 'False negatives in 1 frame: 3.png' in run_cli('evaluate', model_path, DIRECTORY)[1]


@pytest.mark.parametrize('is_label_file', [False, True])
def test_edits_in_the_page_are_used_and_named(run_evaluate, label_path, examples, is_label_file):
    source = label_path if is_label_file else label_path.parent
    add_box_in_page(SourceSpec(source), examples[1].labels[0].box)
    summary = run_evaluate(source)
    assert (summary['false_alarms'], summary['warnings']) == (0, [])
    assert summary['sources'][0]['labels'] == f'{source.stem}_labels.json'
    summary = run_evaluate(source, '--ignore-edits')
    assert summary['false_alarms'] == 1 and 'were not used' in summary['warnings'][0]


def test_edited_import_is_refused_until_labels_are_chosen(
    run_cli, model_path, label_path, examples
):
    spec, arguments = SourceSpec(label_path.parent, label_path), ('evaluate', model_path, DIRECTORY)
    with open_session(spec, None, None, TrainingSettings()):
        assert run_cli(*arguments, '--labels', label_path)[0] == 0
    add_box_in_page(spec, examples[1].labels[0].box)
    exit_code, _, errors = run_cli(*arguments, '--labels', label_path)
    assert exit_code == 1 and '--ignore-edits' in errors


def test_edits_of_another_source_with_the_same_name_are_not_used(
    run_evaluate, label_path, examples, tmp_path
):
    add_box_in_page(SourceSpec(label_path.parent), examples[1].labels[0].box)
    other = shutil.copytree(label_path.parent, tmp_path / 'other' / DIRECTORY)
    assert run_evaluate(other)['false_alarms'] == 1


def test_unchecked_automatic_boxes_are_left_out_and_fail_the_gate(
    run_cli, model_path, label_path, examples
):
    add_box_in_page(SourceSpec(label_path.parent), examples[1].labels[0].box, 'automatic')
    exit_code, output, errors = run_cli('evaluate', model_path, DIRECTORY, '--min-ap', 0)
    assert output.startswith('Warning: Left out 1 ') and 'Frames: 2' in output
    assert exit_code == 1 and 'automatic boxes are unchecked' in errors


def test_training_frames_are_marked_and_fail_the_gate(
    run_cli, model, model_path, training_bag, tmp_path
):
    with open_source(training_bag) as source:
        write_image(tmp_path / 'renamed/a.png', source.read(1))
        write_coco(tmp_path / 'renamed', [('a.png', source.match_labels()[0].labels)])
    (tmp_path / 'a.csv').write_text('frame,label,x,y,width,height\n1,teapot,1,2,90,90\n')
    record = {key: value for key, value in model.record.items() if key != RECORD_KEY}
    replace(model, record=record).save('old.hbm')
    for arguments in [(model_path, 'renamed'), ('old.hbm', training_bag, '--labels', 'a.csv')]:
        exit_code, output, errors = run_cli(
            'evaluate', *arguments, '--min-ap', 0, '--report', 'r.html'
        )
        assert (
            output.startswith('Warning: Not a test') and exit_code == 1 and 'Not a test' in errors
        )
        assert 'Not a test' in (tmp_path / 'r.html').read_text('utf-8').partition('<header>')[0]


def test_source_with_no_object_measures_false_positives(
    run_cli, run_evaluate, model_path, label_path
):
    assert 'has a labelled object' in run_cli('evaluate', model_path, DIRECTORY, '--no-objects')[2]
    write_coco(label_path.parent, [(f'{number}.png', ()) for number in (1, 2, 3)])
    summary = run_evaluate(DIRECTORY, '--report', 'r.html')
    assert (summary['AP'], summary['classes']['teapot']['false_alarms']) == (None, 3)
    assert run_cli('evaluate', model_path, DIRECTORY, '--min-ap', 0)[0] == 1
    label_path.unlink()
    assert '--no-objects' in run_cli('evaluate', model_path, DIRECTORY)[2]
    assert run_evaluate(DIRECTORY, '--no-objects')['false_alarms'] == 3
