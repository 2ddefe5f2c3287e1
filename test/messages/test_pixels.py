import struct
import zlib

import cv2
import numpy as np
import pytest

from hb_detector import FrameError
from hb_detector.messages.pixels import convert_to_uint8, decompress_image

GREY = cv2.resize(np.random.default_rng(0).integers(0, 256, (12, 16), np.uint8), (320, 240))
SENSORS = {
    '10 bits': GREY.astype(np.uint16) << 2,
    '12 bits, colour': np.dstack([GREY, GREY[::-1], GREY // 2]).astype(np.uint16) << 4,
    'thermal': 2 * GREY.astype(np.uint16) + 29400,
}


@pytest.mark.parametrize('sensor', SENSORS)
@pytest.mark.parametrize('seed', range(8))
def test_defective_pixels_do_not_change_scale(sensor, seed):
    random, pixels = np.random.default_rng(seed), SENSORS[sensor].copy()
    is_defective = random.random(GREY.shape) < 0.002
    x, y = random.integers(0, 236, 2)
    is_defective[0] = is_defective[:, x] = is_defective[y : y + 4, y : y + 4] = True
    pixels[is_defective] = (0, 65535)[seed % 2]
    expected, actual = convert_to_uint8(SENSORS[sensor]), convert_to_uint8(pixels)
    assert np.ptp(expected) > 100
    assert np.abs(actual.astype(int) - expected)[~is_defective].max() <= 2


@pytest.mark.parametrize('difference', [-300, 300])
def test_thin_object_on_flat_thermal_background_stays_visible(difference):
    pixels = np.full((240, 320), 30000, np.uint16)
    pixels[100] = 30000 + difference
    image = convert_to_uint8(pixels).astype(int)
    assert (image[100, 0] - image[0, 0]) * np.sign(difference) > 100


@pytest.mark.parametrize('value', [0, 200, 65535])
@pytest.mark.parametrize('shape', [(1, 1), (2, 40), (9, 9, 3)])
def test_tiny_constant_image_keeps_shape(shape, value):
    assert convert_to_uint8(np.full(shape, value, np.uint16)).shape == shape


def encode_jpeg(image=GREY, restart_interval=0):
    options = cv2.IMWRITE_JPEG_RST_INTERVAL, restart_interval
    return cv2.imencode('.jpg', image, options)[1].tobytes()


def decode_jpeg(content, name='a.jpg'):
    return decompress_image(np.frombuffer(content, np.uint8), follow_exif=True, name=name)


@pytest.mark.parametrize('image', [GREY, np.dstack([GREY, GREY[::-1], GREY // 2])])
def test_valid_jpeg_matches_opencv(image):
    content = encode_jpeg(image)
    expected = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_ANYCOLOR)
    np.testing.assert_allclose(decode_jpeg(content), expected, atol=1)


def test_corrupt_jpeg_is_rejected(capfd):
    random, content, corrupt_count = np.random.default_rng(0), encode_jpeg(), 0
    for start in random.integers(700, len(content) - 100, 60):
        damaged = content[:start] + random.bytes(20).replace(b'\xff', b'\0') + content[start + 20 :]
        cv2.imdecode(np.frombuffer(damaged, np.uint8), cv2.IMREAD_ANYCOLOR)
        if 'Corrupt JPEG data' in capfd.readouterr().err:
            corrupt_count += 1
            with pytest.raises(FrameError, match='libjpeg reports'):
                decode_jpeg(damaged)
    assert corrupt_count > 10


def test_truncated_jpeg_with_end_marker_is_rejected():
    with pytest.raises(FrameError, match='premature end'):
        decode_jpeg(encode_jpeg()[:5000] + b'\xff\xd9', name='')


def test_usb_camera_padding_is_accepted(caplog):
    content = encode_jpeg(restart_interval=20)
    expected = decode_jpeg(content)
    assert np.array_equal(decode_jpeg(content[:-2] + bytes(300) + content[-2:]), expected)
    assert not caplog.messages
    assert np.array_equal(
        decode_jpeg(content.replace(b'\xff\xd3', b'abcdefgh\xff\xd3', 1)), expected
    )
    assert 'a.jpg was used' in caplog.text


@pytest.mark.parametrize('size', [(12_000, 12_000), (30_000, 30_000), (40_000, 1)])
def test_image_over_size_limit_is_rejected_by_header(size):
    png = bytearray(cv2.imencode('.png', np.zeros((8, 8), np.uint8))[1].tobytes())
    png[16:24] = struct.pack('>II', *size)
    png[29:33] = struct.pack('>I', zlib.crc32(png[12:29]))
    with pytest.raises(FrameError, match='Scale it to at most'):
        decompress_image(np.frombuffer(png, np.uint8), follow_exif=True)
