"""Runs torch's own distributed_test for the backend "gloo" on three ranks, and prints each test's outcome.

Arguments, if any, name the tests.
"""

import multiprocessing
import os
import sys
import unittest

os.environ |= {"BACKEND": "gloo", "WORLD_SIZE": "3"}

from torch.testing._internal.distributed.distributed_test import DistributedTest, TestDistBackend


class Suite(TestDistBackend, DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("forkserver").Process)  # which imports torch only once

    @classmethod
    def _run(cls, *arguments, **keywords):
        os.environ |= keywords.pop("environment")
        super()._run(*arguments, **keywords)

    def _start_processes(self, process):
        environment = {"environment": dict(os.environ)}  # each test has a folder of its own there
        super()._start_processes(lambda kwargs, **rest: process(kwargs=kwargs | environment, **rest))


if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["torch._dynamo", DistributedTest.__module__])
    for name in sys.argv[1:] or unittest.defaultTestLoader.getTestCaseNames(Suite):
        unittest.TestSuite([Suite(name)]).run(result := unittest.TestResult())
        print(name, "skipped" if result.skipped else "passed" if result.wasSuccessful() else "failed", flush=True)
        for _, text in result.errors + result.failures:
            print(text, file=sys.stderr)
