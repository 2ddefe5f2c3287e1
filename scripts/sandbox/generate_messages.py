"""Generate the message packages that have no wheel, into the sandbox that runs this file."""

from __future__ import annotations

import os
import re
import runpy
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from string import Template

VISION_MSGS_SOURCE = Path(__file__).resolve().parents[2] / 'hb_detector/messages/vision_msgs.py'

PACKAGE_XML = Template("""<?xml version="1.0"?>
<package format="3">
  <name>$name</name>
  <version>0.0.0</version>
  <description>The $name types that hb_detector uses.</description>
  <maintainer email="sandbox@example.invalid">hb_detector sandbox</maintainer>
  <license>Apache-2.0</license>
  <buildtool_depend>ament_cmake</buildtool_depend>
  <buildtool_depend>rosidl_default_generators</buildtool_depend>
  <depend>geometry_msgs</depend>
  <depend>std_msgs</depend>
  <member_of_group>rosidl_interface_packages</member_of_group>
  <export><build_type>ament_cmake</build_type></export>
</package>
""")

CMAKE_LISTS = Template("""cmake_minimum_required(VERSION 3.20)
project($name)
foreach(package ament_cmake rosidl_default_generators geometry_msgs std_msgs)
  find_package($${package} REQUIRED)
endforeach()
file(GLOB messages RELATIVE $${CMAKE_SOURCE_DIR} msg/*.msg)
rosidl_generate_interfaces($name $${messages} DEPENDENCIES geometry_msgs std_msgs)
ament_package()
""")


def load_definitions() -> dict[str, dict[str, str]]:
    """Return the .msg text by package name and message name, without importing hb_detector."""
    return {
        'tf2_msgs': {'TFMessage': 'geometry_msgs/TransformStamped[] transforms\n'},
        'vision_msgs': runpy.run_path(str(VISION_MSGS_SOURCE))['DEFINITIONS'],
    }


def patch_include_paths(prefix: Path) -> None:
    """Replace the build machine's include paths in the wheels' CMake files with this Python's."""
    import numpy

    def get_include_path(match: re.Match[str]) -> str:
        return numpy.get_include() if 'numpy' in match[0] else sysconfig.get_path('include')

    for path in prefix.glob('share/*/cmake/export_*__rosidl_generator_pyExport.cmake'):
        path.write_text(re.sub(r'/opt/python/[^;"]*', get_include_path, path.read_text()))


def write_package(name: str, definitions: dict[str, str], source_directory: Path) -> None:
    """Write the sources of an interface package to `source_directory`."""
    (source_directory / 'msg').mkdir()
    for message_name, text in definitions.items():
        (source_directory / 'msg' / f'{message_name}.msg').write_text(text)
    (source_directory / 'package.xml').write_text(PACKAGE_XML.substitute(name=name))
    (source_directory / 'CMakeLists.txt').write_text(CMAKE_LISTS.substitute(name=name))


def install_package(source_directory: Path, prefix: Path) -> None:
    """Build the package in `source_directory`, and install it under `prefix`."""
    environment = {
        **os.environ,
        'AMENT_PREFIX_PATH': str(prefix),
        'CMAKE_PREFIX_PATH': str(prefix),
        'PATH': f'{prefix / "bin"}{os.pathsep}{os.environ["PATH"]}',
    }
    options = [f'-DCMAKE_INSTALL_PREFIX={prefix}', f'-DPython3_EXECUTABLE={sys.executable}']
    for arguments in (
        ['-S', '.', '-B', 'build', '-DBUILD_TESTING=OFF', *options],
        ['--build', 'build', '--target', 'install', '--parallel', str(os.cpu_count())],
    ):
        subprocess.run(['cmake', *arguments], check=True, cwd=source_directory, env=environment)


def main() -> None:
    patch_include_paths(Path(sys.prefix))
    for name, definitions in load_definitions().items():
        with tempfile.TemporaryDirectory() as source_directory:
            write_package(name, definitions, Path(source_directory))
            install_package(Path(source_directory), Path(sys.prefix))


if __name__ == '__main__':
    main()
