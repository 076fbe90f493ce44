"""Small fusions of the kinds that people schedule by hand, each with random sizes."""

from random import Random

from fusermlir import DataType, FusionDefinition
from fusermlir.errors import ScheduleRefused
from fusermlir.fuzz import Input, check
from fusermlir.fuzz.schedules import draw_schedule

FUSIONS = {}


def fusion(*layouts):
    """Each of `layouts` names an input's axes. The function gives the outputs."""

    def register(outputs):
        def define(seed):
            random = Random(f"{outputs.__name__}{seed}")
            sizes = {axis: random.choice((1, 2, 3, 4, 5, 8, 12, 16, 33)) for axis in "abc"}
            static = random.random() < 0.6
            shapes = [tuple(sizes[axis] for axis in layout) for layout in layouts]
            with FusionDefinition() as fd:
                inputs = [fd.define_tensor([n if static else -1 for n in s]) for s in shapes]
                for output in outputs(fd.ops, *inputs):
                    fd.add_output(output)
            return fd, [Input(DataType.Float, s, seed=seed + n) for n, s in enumerate(shapes)]

        FUSIONS[outputs.__name__] = define
        return define

    return register


@fusion("abc", "c", "ab")
def broadcasts(ops, x, bias, scale):
    shifted = bias + 1
    return [(x + shifted) * ops.broadcast(scale, [False, False, True]), shifted]


@fusion("ab", "ba")
def transpose(ops, x, y):
    return [ops.permute(ops.neg(x), [1, 0]) + y]


@fusion("abc")
def two_reduced_axes(ops, x):
    return [ops.sum(x + 1, [0, 2]), ops.argmax(x, [0, 2])]


@fusion("ab")
def softmax(ops, x):
    return [ops.softmax(x * 2, 1)]


@fusion("ab", "b")
def layer_norm(ops, x, weight):
    variance, mean = ops.var_mean(x, [1], correction=0, keepdim=True)
    return [(x - mean) * ops.rsqrt(variance + 1) * weight, mean]


@fusion("ab")
def both_directions(ops, x):
    return [ops.sum(x, [0]), ops.max(x, [1])]


@fusion("abc")
def movement(ops, x):
    flat = ops.reshape(x + 1, [x.size(0), -1])
    return [ops.sum(ops.cat([ops.pad(flat, [1, 2]), flat], 1), [1])]


@fusion("ab")
def scan(ops, x):
    return [ops.cumsum(x + 1, 0) + x]


def is_accepted(fd, inputs, seed, device, torch=False):
    """Raises if the answer under a random schedule is wrong."""
    lines = []
    try:
        lines = draw_schedule(fd, seed)
        check(fd, inputs, device=device, torch=torch)
    except ScheduleRefused:
        return False
    except Exception as error:
        error.add_note("\n".join([repr(fd), f"inputs = {inputs}", *lines]))
        raise
    return True
