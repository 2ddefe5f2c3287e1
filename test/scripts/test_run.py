"""How scripts/run selects its interpreter and its environment. No test builds an environment."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
VERSION = '{}.{}'.format(*sys.version_info)
BASE_PYTHON = Path(sys.base_prefix, f'bin/python{VERSION}').resolve()
SHELL_TOOLS = 'bash dirname env flock ln mkdir readlink realpath rm touch'
# Arguments: create --yes --quiet --prefix PREFIX ...
FAKE_MICROMAMBA = f'echo "$@"; mkdir -p "$5/bin"; ln -s {BASE_PYTHON} "$5/bin/python"'

requires_scripts_run = pytest.mark.skipif(
    not Path(sys.prefix, 'env.sh').exists(), reason='not run by scripts/run'
)


@pytest.fixture
def checkout(tmp_path):
    """A second checkout, whose .python-version is the version that runs the tests."""
    ignore = shutil.ignore_patterns('.*', '__pycache__', 'build', 'install', 'log', 'test', 'docs')
    path = shutil.copytree(CHECKOUT, tmp_path / 'another checkout', ignore=ignore)
    (path / '.python-version').write_text(f'{VERSION}\n')
    return path


class FakeMachine:
    """A PATH with shell tools, and no Python until a test adds one."""

    def __init__(self, directory):
        self.directory = directory
        self.cache_directory = directory / 'cache'
        self.environment = {'PATH': str(directory), 'XDG_CACHE_HOME': str(self.cache_directory)}
        directory.mkdir()
        for name in SHELL_TOOLS.split():
            (directory / name).symlink_to(shutil.which(name))

    def add_script(self, name, body):
        (self.directory / name).write_text(f'#!/bin/sh\n{body}\n')
        (self.directory / name).chmod(0o755)

    def run_command(self, *command):
        return subprocess.run(
            command, env=self.environment, cwd=self.directory, capture_output=True, text=True
        )

    def find_python(self, version=VERSION):
        return self.run_command(CHECKOUT / 'scripts/sandbox/find-python', version)


@pytest.fixture
def machine(tmp_path):
    return FakeMachine(tmp_path / 'bin')


def evaluate_in_prepare(checkout, expression, **variables):
    return subprocess.check_output(
        [sys.executable, '-c', f'import prepare; print(prepare.{expression})'],
        cwd=checkout / 'scripts/sandbox',
        env={**os.environ, **variables},
        text=True,
    ).strip()


@requires_scripts_run
def test_another_checkout_shares_the_environment_but_runs_its_own_code(checkout, tmp_path):
    code = 'import sys, hb_detector; print(sys.prefix); print(hb_detector.__file__)'
    command = [checkout / 'scripts/run', 'python', '-c', code]
    lines = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert lines == [sys.prefix, str(checkout / 'hb_detector/__init__.py')]


@requires_scripts_run
@pytest.mark.skipif('ROS_DISTRO' in os.environ, reason='a sourced ROS has its own Python')
def test_the_sandbox_uses_the_version_in_the_python_version_file():
    assert (CHECKOUT / '.python-version').read_text() == f'{VERSION}\n'


def test_a_change_of_requirements_changes_the_environment(checkout):
    original = evaluate_in_prepare(checkout, 'get_environment_directory()')
    with (checkout / 'requirements.txt').open('a') as file:
        file.write('joblib\n')
    assert evaluate_in_prepare(checkout, 'get_environment_directory()') != original


def test_a_failing_shim_is_skipped(machine):
    machine.add_script(f'python{VERSION}', 'echo "pyenv: command not found" >&2; exit 127')
    (machine.directory / 'python3').symlink_to(BASE_PYTHON)
    result = machine.find_python()
    assert (result.stdout, result.stderr) == (f'{BASE_PYTHON}\n', '')


def test_a_pyenv_shim_receives_the_version_outside_the_checkout(machine):
    machine.add_script('python3', f'[ "$PYENV_VERSION" = {VERSION} ] && exec {BASE_PYTHON} "$@"')
    assert machine.find_python().stdout == f'{BASE_PYTHON}\n'


def test_a_missing_version_fails_before_the_build_and_names_a_command(machine, checkout):
    (checkout / '.python-version').write_text('3.99\n')
    (machine.directory / 'python3').symlink_to(BASE_PYTHON)
    result = machine.run_command(checkout / 'scripts/run', 'true')
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert line.endswith('uv python install 3.99')
    assert not machine.cache_directory.exists()


def test_uv_provides_a_missing_version(machine):
    machine.add_script(
        'uv', f'until [ "$1" = python ]; do shift; done; shift; exec {BASE_PYTHON} "$@"'
    )
    assert machine.find_python().stdout == f'{BASE_PYTHON}\n'


def test_micromamba_installs_a_missing_version_once_if_uv_fails(machine):
    machine.add_script('uv', 'exit 1')
    machine.add_script('micromamba', FAKE_MICROMAMBA)
    first, second = machine.find_python(), machine.find_python()
    assert first.stdout == second.stdout == f'{BASE_PYTHON}\n'
    assert f'--override-channels --channel conda-forge python={VERSION}' in first.stderr
    assert second.stderr == ''


def test_an_incomplete_micromamba_installation_is_replaced(machine):
    machine.add_script('micromamba', f'{FAKE_MICROMAMBA}; exit 1')
    assert machine.find_python().returncode == 1
    machine.add_script('micromamba', FAKE_MICROMAMBA)
    result = machine.find_python()
    assert 'Installing Python' in result.stderr
    assert result.stdout == f'{BASE_PYTHON}\n'


def test_a_sourced_ros_uses_the_python_that_imports_rclpy(machine):
    pytest.importorskip('rclpy')
    machine.add_script('python3', f'exec {BASE_PYTHON} -I -S "$@"')  # cannot import rclpy
    path = os.pathsep.join([str(machine.directory), str(Path(sys.executable).parent)])
    machine.environment = {**os.environ, 'PATH': path}
    assert machine.find_python('ros').stdout == f'{BASE_PYTHON}\n'


def test_ros_distro_without_rclpy_names_the_file_to_source(machine):
    machine.environment['ROS_DISTRO'] = 'lyrical'
    machine.add_script('python3', f'exec {BASE_PYTHON} -I -S "$@"')
    result = machine.run_command(CHECKOUT / 'scripts/run', 'true')
    assert result.returncode == 1
    assert 'source /opt/ros/lyrical/setup.bash' in result.stderr


@pytest.mark.parametrize(
    ('distribution', 'numpy_version', 'expected'),
    [('humble', '1.21.5', 'numpy==1.*'), ('lyrical', '2.3.5', 'numpy==2.*')],
)
def test_the_numpy_major_version_of_a_sourced_ros_is_kept(
    tmp_path, distribution, numpy_version, expected
):
    (tmp_path / 'numpy.py').write_text(f'__version__ = {numpy_version!r}')
    (tmp_path / 'numpy.egg-info').write_text(f'Name: numpy\nVersion: {numpy_version}\n')
    variables = {'ROS_DISTRO': distribution, 'PYTHONPATH': str(tmp_path)}
    assert evaluate_in_prepare(CHECKOUT, 'get_ros_requirement()', **variables) == expected

    readme = (CHECKOUT / 'README.md').read_text()
    assignment, argument = (
        re.search(pattern, readme)[0] for pattern in ('numpy_major=.*', '"numpy==.*?"')
    )
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ['PATH']])
    output = subprocess.check_output(
        ['bash', '-c', f'{assignment}\necho {argument}'],
        env={**os.environ, **variables, 'PATH': path},
        text=True,
    )
    assert output.strip() == expected
