"""TVM's name for each of our operations. Reading TE and emitting TIR both use these tables."""

from tvm import tirx

BINARY_NODES = {
    "add": tirx.Add,
    "sub": tirx.Sub,
    "mul": tirx.Mul,
    "div": tirx.Div,  # integers round towards zero
    "mod": tirx.Mod,
    "floordiv": tirx.FloorDiv,
    "floormod": tirx.FloorMod,
    "min": tirx.Min,
    "max": tirx.Max,
    "lt": tirx.LT,
    "le": tirx.LE,
    "eq": tirx.EQ,
    "ne": tirx.NE,
    "and": tirx.And,
    "or": tirx.Or,
    "bit_and": tirx.BitwiseAnd,
    "bit_or": tirx.BitwiseOr,
    "bit_xor": tirx.BitwiseXor,
    "shift_left": tirx.LShift,
    "shift_right": tirx.RShift,
}

_FUNCTIONS = """
    acos acosh asin asinh atan atan2 atanh copysign cos cosh erf exp exp10 exp2 fabs floor fma fmod hypot isnan
    log log10 log1p nearbyint nextafter popcount pow reinterpret round rsqrt sigmoid sin sinh sqrt tan tanh trunc
"""
INTRINSICS = {name: f"tirx.{name}" for name in _FUNCTIONS.split()} | {"ceil": "prim.ceil", "log2": "prim.log2"}

# Operations that TVM lacks. In TE, each is a `call_pure_extern` of this name.
EXTERNS = {"quantize": "stridec.quantize"}
