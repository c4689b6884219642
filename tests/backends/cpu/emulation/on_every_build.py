"""A program that runs the small conformance suite, and the tests of integer arithmetic, on several builds at once.

    on_every_build.py COMMANDS REPORT

COMMANDS is JSON, with the command for each build's host. REPORT gets each build's count of cases and its failures.

A case's inputs and oracle cost more than its kernels. So each run of a case sends its calls to every build, and its
verdict holds for all that gave the same bits throughout. It is then run again for the others.
"""

import json
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
from _pytest.runner import runtestprotocol
from bridge import Bridge, Host

from moe_hal.conformance import Settings, Size
from moe_hal.conformance.runner import run
from moe_hal_cpu import library

# What torch.compile does is the same for every build.
SUITE = Settings("cpu", size=Size.SMALL, select="not test_torch", complete=True)
# They reach every height of tile, which the suite does not. These depths cover each length of segment.
INTEGER_TESTS = [str(Path(__file__).parents[1] / "test_cpu_integers.py"), "-k", "32-32 or 320-64 or 416-416 or 70-70"]


class EveryBuild:
    """The pytest plugin."""

    def __init__(self, bridge, hosts):
        self._bridge, self._hosts = bridge, hosts
        self.report = {host.name: {"passed": 0, "failures": []} for host in hosts}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        waiting = self._hosts
        while waiting:
            self._bridge.hosts = waiting
            steps = runtestprotocol(item, nextitem=nextitem)
            failures = [f"{item.name}\n{step.longreprtext}" for step in steps if step.failed]
            for host in self._bridge.hosts:
                self.report[host.name]["passed"] += all(step.passed for step in steps)
                self.report[host.name]["failures"] += failures
            waiting = [host for host in waiting if host not in self._bridge.hosts]
        return True


def main(commands, report):
    hosts = [Host(name, command) for name, command in json.loads(commands).items()]
    bridge = Bridge(hosts)
    plugin, pytest_main = EveryBuild(bridge, hosts), pytest.main

    def with_plugin(arguments, plugins=()):
        return pytest_main(arguments, plugins=[*plugins, plugin])

    with mock.patch.object(library, "load", partial(library.kernels_of, bridge)):
        with mock.patch.object(pytest, "main", with_plugin):
            results = run(SUITE)
        status = with_plugin([*INTEGER_TESTS, "--quiet", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider"])
    for host in hosts:
        host.close()
    Path(report).write_text(json.dumps(plugin.report))
    # Failed cases are in the report. Anything else that went wrong concerns every build.
    assert results.passed or results.failures, results.objections()
    assert status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), status


if __name__ == "__main__":
    main(*sys.argv[1:])
