"""A JSON manifest and named arrays in one netCDF file, written atomically and checked when read."""

import io
import json
import os
import shutil
import uuid
import zlib
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

FilePath: TypeAlias = str | os.PathLike[str]
Manifest: TypeAlias = dict[str, Any]
Arrays: TypeAlias = dict[str, np.ndarray]

FORMAT_VERSION = 2
TRACE_PREFIX = "trace."  # arrays with this prefix are stored in the "posterior" group, which ArviZ reads
_VERSION_ATTRIBUTE, _CHECKSUM_ATTRIBUTE = "bnp_jax_format_version", "bnp_jax_manifest_crc32"


def resolve_output_path(path: FilePath) -> Path:
    """Return `path` as an absolute path. Raise if no file can be written there."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: parent directory {target.parent} does not exist")
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot save to {path}: it exists and is not a regular file")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"cannot save to {path}: parent directory {target.parent} is not writable")
    return target


def get_sibling_path(target: Path, suffix: str) -> Path:
    """Return a hidden path in the directory of `target`, with a name of bounded length specific to it."""
    return target.with_name(f".{target.name[:50]}.{zlib.crc32(os.fsencode(target.name)):08x}.{suffix}")


def write_file(path: FilePath, manifest: Manifest, arrays: Arrays) -> None:
    """Replace `path` atomically, so that it is always either the old file or the complete new one."""
    target = resolve_output_path(path)
    # HDF5 crashes the process after a failed write, so it writes to memory and Python writes to the disk.
    contents = _serialize_contents(manifest, arrays)
    partial_path = get_sibling_path(target, f"{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial_path.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial_path)
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial_path, target)
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(target)
        raise
    finally:
        partial_path.unlink(missing_ok=True)


def read_file(path: FilePath) -> tuple[int, Manifest, Arrays]:
    """Return the file's format version, and the manifest and arrays that were passed to `write_file`."""
    import h5py  # not needed to sample

    # Given a file object, HDF5 takes no lock, so another program may have the file open.
    with Path(path).expanduser().open("rb") as stream:
        try:
            with h5py.File(stream, "r") as file:
                version = int(np.ravel(file.attrs.get(_VERSION_ATTRIBUTE, 0))[0])
                if 0 < version <= FORMAT_VERSION:
                    return version, *_read_contents(file)
        except (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError) as error:
            raise ValueError(f"{path} is damaged, or is not a saved fit: {error}") from error
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, but this bnp_jax reads up to {FORMAT_VERSION}: upgrade it"
        )
    raise ValueError(f"{path} is not a fit saved by bnp_jax")


def _read_contents(file: Any) -> tuple[Manifest, Arrays]:
    def read_array(name: str, checksum: int) -> np.ndarray:
        array = file["/".join(_locate_array(name))][...]
        if _compute_checksum(array) != checksum:
            raise ValueError(f"{name} fails its checksum")
        return array

    manifest = json.loads(read_array("manifest", np.ravel(file.attrs[_CHECKSUM_ATTRIBUTE])[0]).tobytes())
    array_metadata = manifest.pop("arrays")
    return manifest, {
        name: read_array(name, crc).view(dtype) for name, (dtype, crc) in array_metadata.items()
    }


def _locate_array(name: str) -> tuple[str, str]:
    """Return the netCDF group and variable name of the array `name`."""
    group = "posterior" if name.startswith(TRACE_PREFIX) else "run"
    return group, name.removeprefix(TRACE_PREFIX).replace("/", "|")


def _compute_checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _serialize_contents(manifest: Manifest, arrays: Arrays) -> memoryview:
    """Return the bytes of the netCDF file."""
    import h5netcdf  # not needed to sample

    array_metadata = {name: (array.dtype.str, _compute_checksum(array)) for name, array in arrays.items()}
    manifest_bytes = np.frombuffer(json.dumps(manifest | {"arrays": array_metadata}).encode(), np.uint8)
    buffer = io.BytesIO()
    with h5netcdf.File(buffer, "w") as file:
        file.attrs[_VERSION_ATTRIBUTE] = FORMAT_VERSION
        file.attrs[_CHECKSUM_ATTRIBUTE] = _compute_checksum(manifest_bytes)
        file.create_group("run")
        for name, array in (arrays | {"manifest": manifest_bytes}).items():
            group_name, variable_name = _locate_array(name)
            dims = [f"{variable_name}_dim_{axis}" for axis in range(array.ndim)]
            if group_name == "posterior":
                dims[:2] = "chain", "draw"
                if group_name not in file.groups:
                    file.create_group(group_name).attrs["inference_library"] = "bnp_jax"
                    for dim, size in zip(dims[:2], array.shape, strict=False):
                        _add_variable(file[group_name], dim, [dim], np.arange(size))
            _add_variable(file[group_name], variable_name, dims, array)
    return buffer.getbuffer()


def _add_variable(group: Any, name: str, dims: list[str], array: np.ndarray) -> None:
    for dim, size in zip(dims, array.shape, strict=True):
        if dim not in group.dimensions:
            group.dimensions[dim] = size
    if array.dtype.kind not in "iuf":  # netCDF has no booleans or dates
        array = array.view(f"i{array.itemsize}")
    is_compressed = array.dtype.kind != "f" and array.nbytes > 4096  # sampled floats do not compress
    options = {"compression": "gzip", "compression_opts": 1, "shuffle": True} if is_compressed else {}
    group.create_variable(name, tuple(dims), data=array, **options)
