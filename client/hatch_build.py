"""Adds nodekin_protos to the client's distributions."""

from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ProtosBuildHook(BuildHookInterface):
    """Includes the package from the repository, unless the build is from an sdist, which contains it."""

    def initialize(self, version, build_data):
        if not (Path(self.root) / "nodekin_protos").exists():
            build_data["force_include"][str(Path(self.root).parent / "protos/nodekin_protos")] = (
                "nodekin_protos"
            )
