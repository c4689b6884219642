"""A build's verdict is another's only if their bits agree, and a stray access is noticed."""

import subprocess
import sys

import pytest
import torch
from emulation import builds
from emulation.bridge import Bridge, Host

from moe_hal.native import Launch, bind
from moe_hal.native.builder import INCLUDE_DIRECTORY

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the builds' hosts share memory as Linux does")

SOURCE = """
#include "moe_hal/abi.h"
MOE_EXPORT void moe_use_thread_pool(void*) {}
MOE_EXPORT int64_t moe_aux_loss(const moe::AuxLossArgs* args, const moe::Launch*) {
  float *in = args->probs.as<float>(), *out = args->out.as<float>();
  BODY;
  return moe::kOk;
}
"""
BODIES = {
    "right": "*out = in[15]",
    "different": "*out = in[14]",
    "reads on": "*out = in[15] + 0 * in[16]",
    "writes on": "out[0] = out[1] = in[15]",
}


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    folder, hosts = tmp_path_factory.mktemp("faults"), {}
    for name, body in BODIES.items():
        command = ["c++", "-shared", "-fPIC", f"-I{INCLUDE_DIRECTORY}", f"-DBODY={body}", "-xc++", "-"]
        subprocess.run([*command, "-o", folder / name], input=SOURCE, text=True, check=True)
        hosts[name] = Host(name, [builds.host_program(folder, "c++"), folder / name])
    yield hosts
    for host in hosts.values():
        host.close()


def call(bridge):
    out = torch.zeros(())
    bind(bridge, lambda _: Launch()).aux_loss(torch.arange(16.0).view(1, 16), torch.ones(16), 1.0, out)
    return out.item()


def test_only_builds_with_the_same_bits_stay(hosts):
    bridge = Bridge([*hosts.values(), hosts["right"]])
    assert call(bridge) == 15
    assert [host.name for host in bridge.hosts] == ["right", "right"]


@pytest.mark.parametrize("name, message", [("reads on", "died with status -11"), ("writes on", "wrote outside")])
def test_a_stray_access_fails_the_build_that_made_it(hosts, name, message):
    bridge = Bridge([hosts[name], hosts["right"]])
    with pytest.raises(AssertionError, match=message):
        call(bridge)
    assert bridge.hosts == [hosts[name]]
