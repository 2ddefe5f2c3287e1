"""One description of the package, for both colcon and pip."""

from pathlib import Path
from xml.etree import ElementTree

from setuptools import find_packages, setup

NAME = 'hb_detector'
SHARE = f'share/{NAME}'
ROOT = Path(__file__).resolve().parent  # colcon --symlink-install runs a symlink to this file

manifest = ElementTree.parse(ROOT / 'package.xml')
lines = (ROOT / 'requirements.txt').read_text().splitlines()
requirements = [line for line in lines if line and not line.startswith('#')]


def find_package_data() -> list[str]:
    """Return the package's non-Python files. setuptools expands `**` only from version 62.3."""
    package_directory = ROOT / NAME
    return sorted(
        path.relative_to(package_directory).as_posix()
        for path in package_directory.rglob('[!.]*')
        if path.is_file() and path.suffix != '.py' and '__pycache__' not in path.parts
    )


def find_share_files(directory: str, pattern: str) -> tuple[str, list[str]]:
    """Return the data_files entry for the files in `directory` that match `pattern`."""
    names = sorted(path.name for path in (ROOT / directory).glob(pattern))
    return f'{SHARE}/{directory}', [f'{directory}/{name}' for name in names]


setup(
    name=NAME,
    version=manifest.findtext('version'),
    description=manifest.findtext('description'),
    maintainer=manifest.findtext('maintainer'),
    maintainer_email=manifest.find('maintainer').get('email'),
    license=manifest.findtext('license'),
    python_requires='>=3.10',
    packages=find_packages(include=[NAME, f'{NAME}.*']),
    package_data={NAME: find_package_data()},
    data_files=[
        ('share/ament_index/resource_index/packages', [f'resource/{NAME}']),
        (SHARE, ['package.xml']),
        (f'{SHARE}/hook', ['resource/commands.dsv']),
        find_share_files('launch', '*.launch.py'),
        find_share_files('config', '*.*'),
        find_share_files('models', '*.hbm'),
    ],
    install_requires=[*requirements, 'opencv-python-headless>=4.5.4'],
    extras_require={
        'dask': ['distributed>=2023.1'],
        'label': ['flask>=3.1', 'werkzeug>=3.1'],
        'test': ['pytest'],  # tells `colcon test` which runner to use
    },
    entry_points={
        'console_scripts': [
            'hb-detector = hb_detector.cli.main:main',
            'detector_node = hb_detector.ros.detector_node:main',
            'learner_node = hb_detector.ros.learner_node:main',
        ],
    },
    zip_safe=False,
)
