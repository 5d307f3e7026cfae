"""The structures of core/ptpe.h and module.c, field for field."""

from ctypes import Structure, c_bool, c_double, c_int32, c_int64, c_void_p, py_object
from typing import Any

KINDS = ("state", "known", "constant", "gather", "dense", "total", "add", "product", "unit", "mask", "bearing")
UNITS = (
    *("sigmoid", "tanh", "softplus", "silu", "gelu", "clamp", "elu", "sin", "exp", "power", "pole", "wrap", "behind"),
    *("mish", "gelu_tanh", "atan", "table", "step", "floor", "capped_exp", "expm1", "log1p", "dominance"),
)


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class Op(Structure):
    _fields_ = _fields(
        (c_int32, "kind unit level out size a b a_size a_level b_level source groups rows"),
        (c_int32 * 3, "data"),
        (c_double * 3, "params"),
    )


class Function(Structure):
    _fields_ = _fields(
        (c_void_p, "ops indices constants points angles"),
        (c_double, "point_weight point_centre"),
        (c_int32, "op_count slots input_size known_size output output_size"),
        (c_int32, "unit_sources sources order point_count latent monomials"),
    )


class Stage(Structure):
    _fields_ = _fields(
        (Function, "function noise"),
        (c_void_p, "state_angles bounds gate"),
        (c_int32, "measures size state_size hidden_start hidden_size noisy_size dt_index"),
    )


class Stream(Structure):
    _fields_ = _fields((c_void_p, "data"), (c_int64, "track step"))


class Feed(Structure):
    _fields_ = _fields((c_void_p, "stage"), (Stream, "known z noise input_noise z_mean z_cov rejected"))


class Job(Structure):
    _fields_ = _fields(
        (c_void_p, "feeds lengths beliefs means covs log_likelihoods"),
        (c_int64, "first_track end_track steps"),
        (c_int32, "feed_count size smooth stop"),
        (c_int64, "track step"),
        (c_int32, "feed"),
    )


class Plan(Structure):
    _fields_ = _fields(
        (c_void_p, "kernel stage"),
        (py_object, "array_type entries snapshots"),
        (c_void_p, "sources numbers known z given_noise work noise input_noise"),
        (c_int32, "size u_size known_size"),
        (c_bool, "rejected"),
    )
