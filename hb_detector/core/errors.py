"""User-facing errors. Each message names the cause and the next step."""


class HbError(Exception):
    """Base of every error that the CLI and the nodes report as one line."""


class SettingError(HbError, ValueError):
    """An argument is out of range or of the wrong type."""


class LearnError(HbError):
    """No model can be trained from the examples."""


class ModelError(HbError):
    """A model file cannot be read."""


class OutputError(HbError):
    """A result cannot be written."""


class SourceError(HbError):
    """A bag, image or label file cannot be used."""


class FrameError(SourceError):
    """One frame cannot be decoded. Other frames may still be valid."""


class NoLabelsError(SourceError):
    """A source has no labels, which only some commands require."""
