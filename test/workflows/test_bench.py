import pytest

from hb_detector.core.errors import SettingError
from hb_detector.demo.dataset import render_frames
from hb_detector.sources.image_files import write_image
from hb_detector.workflows.bench import TOTAL_STAGE, measure_timings


def test_bench_times_every_stage_of_the_first_frames(tmp_path):
    for number, frame in enumerate(render_frames(4, seed=0, scene_count=1)):
        write_image(tmp_path / f'{number}.jpg', frame.image)
    timings = measure_timings('mug', tmp_path, count=3)
    totals = timings.stages[TOTAL_STAGE]
    stages = [seconds for name, seconds in timings.stages.items() if name.startswith(' ')]
    assert len(totals) == 3 and len(stages) == 3
    assert all(0 < sum(parts) <= total for total, *parts in zip(totals, *stages, strict=True))
    assert timings.format_table()[0].startswith('Frames: 3, of 640x480.')
    with pytest.raises(SettingError, match='count is 0'):
        measure_timings('mug', tmp_path, count=0)
