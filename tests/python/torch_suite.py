"""Runs torch's own distributed_test for the backend "gloo" on eight ranks, the least for its subgroups.

It prints the outcome of each test, or of those that its arguments name.
"""

import multiprocessing
import os
import sys
import unittest

os.environ |= {"BACKEND": "gloo", "WORLD_SIZE": "8", "INIT_METHOD": "file://"}

from torch.testing._internal.distributed import distributed_test


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("forkserver").Process)  # which imports torch only once

    @classmethod
    def _run(cls, *arguments, **keywords):
        os.environ |= keywords.pop("environment")
        distributed_test.INIT_METHOD = os.environ["INIT_METHOD"]
        super()._run(*arguments, **keywords)

    def _start_processes(self, process):
        environment = {"environment": dict(os.environ)}  # each test has a folder of its own there
        super()._start_processes(lambda kwargs, **rest: process(kwargs=kwargs | environment, **rest))


if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["torch._dynamo", distributed_test.__name__])
    for name in sys.argv[1:] or unittest.defaultTestLoader.getTestCaseNames(Suite):
        unittest.TestSuite([Suite(name)]).run(result := unittest.TestResult())
        print(name, "skipped" if result.skipped else "passed" if result.wasSuccessful() else "failed", flush=True)
        for _, text in result.errors + result.failures:
            print(text, file=sys.stderr)
