"""Ray's fake multi-node provider, with spot capacity that a test controls. The autoscaler's process imports it."""

import functools
import os
import tempfile
from pathlib import Path

from ray._private import parameter
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider
from ray.autoscaler.node_launch_exception import NodeLaunchException

_RayParams = parameter.RayParams


class SpotProvider(FakeMultiNodeProvider):
    """Launches fail, as EC2's do without capacity, until the file `capacity_path` exists."""

    def create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        if not Path(self.provider_config["capacity_path"]).exists():
            raise NodeLaunchException("InsufficientInstanceCapacity", "there is no spot capacity", None)
        for _ in range(count):
            # Nodes that share a temporary directory overwrite each other's job files.
            directory = tempfile.mkdtemp(prefix="n", dir=os.environ["RAY_TMPDIR"])
            parameter.RayParams = functools.partial(_RayParams, temp_dir=directory, include_log_monitor=False)
            try:
                super().create_node_with_resources_and_labels(node_config, tags, 1, resources, labels)
            finally:
                parameter.RayParams = _RayParams
