"""The decoder's steps between its products, in Triton. Each computes in float32."""

import triton
import triton.language as tl


@triton.jit
def normalise(x, weight, out, row_stride, epsilon, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    places = tl.arange(0, PADDED_WIDTH)
    is_real = places < WIDTH
    values = tl.load(x + row * row_stride + places, is_real, other=0.0).to(tl.float32)
    values = values * tl.rsqrt(tl.sum(values * values, 0) / WIDTH + epsilon)
    if weight is not None:
        values = values * tl.load(weight + places, is_real, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + places, values.to(out.dtype.element_ty), is_real)


@triton.jit
def gate(gates_and_values, out, row_stride, WIDTH: tl.constexpr, PIECE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    places = tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    is_real = places < WIDTH
    given = gates_and_values + row * row_stride + places
    gates = tl.load(given, is_real, other=0.0).to(tl.float32)
    values = tl.load(given + WIDTH, is_real, other=0.0).to(tl.float32)
    gated = gates / (1 + tl.exp(-gates)) * values
    tl.store(out + row * WIDTH + places, gated.to(out.dtype.element_ty), is_real)


@triton.jit
def rotate(
    x,
    cos,
    sin,
    weights,
    token_stride,
    head_stride,
    epsilon,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    PADDED_REST: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr,
):
    """In place. A head is two halves that rotate, and a rest. `weights` add a norm first."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE)[:, None]
    rows = x + token * token_stride + heads.to(tl.int64) * head_stride
    places = tl.arange(0, PADDED_HALF)[None, :]
    in_half = (heads < HEADS) & (places < HALF)
    first = tl.load(rows + places, in_half, other=0.0).to(tl.float32)
    second = tl.load(rows + HALF + places, in_half, other=0.0).to(tl.float32)
    if weights is not None:
        rest_places = 2 * HALF + tl.arange(0, PADDED_REST)[None, :]
        in_rest = (heads < HEADS) & (rest_places < SIZE)
        rest = tl.load(rows + rest_places, in_rest, other=0.0).to(tl.float32)
        squares = tl.sum(first * first + second * second, 1) + tl.sum(rest * rest, 1)
        factor = tl.rsqrt(squares / SIZE + epsilon)[:, None]
        own = weights + heads * SIZE
        first = first * factor * tl.load(own + places, in_half, other=0.0).to(tl.float32)
        second = second * factor * tl.load(own + HALF + places, in_half, other=0.0).to(tl.float32)
        rest = rest * factor * tl.load(own + rest_places, in_rest, other=0.0).to(tl.float32)
    # The second half of a `Rotation` has the sines with their own sign.
    angles = (2 * token + 1) * HALF + places
    cosines = tl.load(cos + angles, places < HALF, other=0.0).to(tl.float32)
    sines = tl.load(sin + angles, places < HALF, other=0.0).to(tl.float32)
    tl.debug_barrier()  # two threads may load one number, and neither must see it overwritten
    dtype = x.dtype.element_ty
    tl.store(rows + places, (first * cosines - second * sines).to(dtype), in_half)
    tl.store(rows + HALF + places, (second * cosines + first * sines).to(dtype), in_half)
    if weights is not None:
        tl.store(rows + rest_places, rest.to(dtype), in_rest)
