"""Get the backbone's pretrained weights from the model hub, or from a file."""

import hashlib
import logging
from pathlib import Path

import numpy as np
import safetensors.numpy

from hb_detector.core.boxes import Array
from hb_detector.core.errors import LearnError
from hb_detector.network.backbone import LayerSpec, list_layer_specs
from hb_detector.network.perceptron import Layer

REPOSITORY, FILE_NAME = 'timm/mobilenetv3_small_100.lamb_in1k', 'model.safetensors'
SHA256 = '46d2c063b18125884c48937afa4c49e18128869e52e8db96df48bf0a4d7ff697'
MAX_FILE_BYTES = 2**27
BATCH_NORM_EPSILON = 1e-5
NEXT_STEP = (
    f'Copy {FILE_NAME} of {REPOSITORY} from the Hugging Face hub, and give it as --backbone.'
)


class DownloadError(LearnError):
    """The pretrained weights are neither cached nor downloadable."""


def download_weights() -> Path:
    """Return the cached file, after downloading it if it is absent or fails its checksum."""
    from huggingface_hub import (
        get_hf_file_metadata,
        hf_hub_download,
        hf_hub_url,
        try_to_load_from_cache,
    )

    cached_path = try_to_load_from_cache(REPOSITORY, FILE_NAME)
    if isinstance(cached_path, str) and _has_checksum(Path(cached_path)):
        return Path(cached_path)
    logging.getLogger('huggingface_hub').setLevel(logging.ERROR)  # its retries, and token advice
    try:
        get_hf_file_metadata(
            hf_hub_url(REPOSITORY, FILE_NAME)
        )  # offline, a download retries for 20 s
        path = Path(hf_hub_download(REPOSITORY, FILE_NAME, force_download=bool(cached_path)))
    except Exception as error:  # the types depend on the version of its HTTP client
        raise DownloadError(
            f'Cannot download the backbone ({type(error).__name__}). {NEXT_STEP}'
        ) from error
    if not _has_checksum(path):
        raise DownloadError(f'The downloaded backbone fails its checksum. {NEXT_STEP}')
    return path


def load_backbone(path: Path) -> tuple[Layer, ...]:
    """Read timm's weights as float16 layers, with batch normalisation folded in."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f'it exceeds {MAX_FILE_BYTES:,} bytes')
        tensors = safetensors.numpy.load(path.read_bytes())
        return tuple(_fold_layer(tensors, spec) for spec in list_layer_specs())
    except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
        raise LearnError(
            f'Cannot read {path} as MobileNetV3-Small weights ({error!r}). {NEXT_STEP}'
        ) from error


def _has_checksum(path: Path) -> bool:
    return hashlib.sha256(path.read_bytes()).hexdigest() == SHA256


def _fold_layer(tensors: dict[str, Array], spec: LayerSpec) -> Layer:
    weights = tensors[f'{spec.name}.weight']
    if spec.normalisation:
        scale, shift, mean, variance = (
            tensors[f'{spec.normalisation}.{key}']
            for key in ('weight', 'bias', 'running_mean', 'running_var')
        )
        scale = scale / np.sqrt(variance + BATCH_NORM_EPSILON)
        weights, bias = weights * scale[:, None, None, None], shift - mean * scale
    else:
        bias = tensors[f'{spec.name}.bias']
    layer = Layer(weights.astype(np.float16), bias.astype(np.float32))
    is_finite = np.isfinite(layer.weights).all() and np.isfinite(bias).all()
    if weights.shape != spec.shape or bias.shape != spec.shape[:1] or not is_finite:
        raise ValueError(f'{spec.name} is not a finite array of shape {spec.shape}')
    return layer
