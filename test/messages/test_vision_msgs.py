import pytest

from hb_detector.bags.records import load_typestore

UPSTREAM_HASHES = {
    'Detection2DArray': '214274120007f4a683866481336b70310268cfa107aebe9d594a6acf75bda968',
    'Detection3DArray': '793f5eab9595ac1c0da07873cc859db42eae51f0ee76056db8562515d830e018',
    'VisionInfo': '95d3116a17484ad91c9a2686e1d54890bbfc3ff6c6a2de137738c4950d45d284',
}


@pytest.mark.parametrize(('name', 'digest'), UPSTREAM_HASHES.items())
def test_type_hashes_match_upstream(name, digest):
    assert load_typestore().hash_rihs01(f'vision_msgs/msg/{name}') == f'RIHS01_{digest}'
