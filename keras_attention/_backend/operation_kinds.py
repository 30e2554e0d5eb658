"""The operations of all three backends that are known, by how their outputs read their inputs.

The names are in lower case, and without underscores.
"""

from keras_attention._backend.modes import on_jax


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


COPIES = names("""
    identity identityn copy clone contiguous detach stage stopgradient deviceput astensor to cast
    convertelementtype type typeas bool int long float half double ensureshape checknumerics""")
RESHAPES = names("reshape view viewas flatten unflatten ravel expanddims unsqueeze squeeze")
SLICES = names("slice stridedslice getitem")
SPREADS = names("broadcastto broadcastindim expand expandas tile repeat fill full ones zeros")
PADS = names("pad padv2 concat concatv2 concatenate cat")
# `min` and `max` are of two tensors on JAX, and reductions elsewhere.
ANDS = names("and iand logicaland bitwiseand minimum mul imul multiply" + " min" * on_jax())
ORS = names("or ior logicalor bitwiseor maximum" + " max" * on_jax())
NOTS = names("not invert logicalnot")
# Each entry of the output reads only the entries at its own place, after broadcasting.
ELEMENTWISE = (COPIES | ANDS | ORS | NOTS) | names("""
    add addv2 addn radd iadd biasadd sub subtract rsub isub rmul div divide realdiv truediv rdiv
    idiv divnonan floordiv floordivide mod floormod truncatemod rem remainder pow rpow integerpow
    neg negative abs sign reciprocal square squareddifference sqrt rsqrt exp exp2 expm1 log log1p
    log2 log10 logaddexp sin cos tan sinh cosh tanh asin acos atan atan2 asinh arcsin arccos arctan
    arctan2 arcsinh erf erfc erfinv floor ceil round trunc real imag complex clip clipbyvalue clamp
    eq equal ne notequal lt less le lessequal gt greater ge greaterequal isnan isinf isfinite
    isclose nantonum where selectv2 selectn maskedfill xor logicalxor bitwisexor bitcast
    bitcastconverttype rightshift bitwiserightshift shiftrightarithmetic relu relu6 leakyrelu elu
    selu celu gelu silu mish sigmoid logistic logsigmoid softplus softsign hardsigmoid hardswish
    hardtanh""")
PRODUCTS = names("matmul batchmatmulv2 batchmatmulv3 bmm dotgeneral einsum tensordot linear")
# Which entries these read depends on their settings, such as an axis. A test on a few positions
# shows it, which it would not for a convolution that reaches further.
WITH_SETTINGS = (RESHAPES | SLICES | SPREADS | PADS | PRODUCTS) | names("""
    transpose permute swapaxes moveaxis movedim pack unpack stack unstack unbind split splitv chunk
    dynamicslice rev reversev2 flip roll repeatinterleave gather gatherv2 resourcegather embedding
    indexselect takealongdim onehot bucketize min max sum mean prod amax amin any all var std norm
    linalgnorm logsumexp countnonzero quantile argmax argmin reducesum reducemax reducemin
    reduceprod reduceor reduceand cumsum cumprod sort argsort topk topkv2 softmax logsoftmax glu
    layernorm rmsnorm normalize batchnorm rfft fftrfft fft scaleddotproductattention""")
# These read nothing of a tensor but its shape.
OF_SHAPES = names("shape shapen size rank zeroslike oneslike fulllike newzeros newones")
# These give a tensor's values to Python, or change it in place, and have no output.
ESCAPES = names("bool int float index item tolist numpy array setitem")
