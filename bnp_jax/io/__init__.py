"""Runs on disk: one netCDF file each, with no pickle."""

from bnp_jax.io.checkpoints import open_checkpoint
from bnp_jax.io.files import FilePath
from bnp_jax.io.runs import read_run, write_run

__all__ = ["FilePath", "open_checkpoint", "read_run", "write_run"]
