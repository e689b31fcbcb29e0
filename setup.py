"""Lists the packages. All other settings are in pyproject.toml.

`perfd dashboards` needs the grafana/ folder, so a wheel holds it as perfd/grafana.
pyproject.toml can either find packages or list them, and this needs both.
"""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["perfd", "perfd.*"]), "perfd.grafana"],
    package_dir={"perfd.grafana": "grafana"},
)
