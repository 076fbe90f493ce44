"""Restores the order of a block in which ops have been given operands that come after them."""

from xdsl.ir import Block, Operation


def put_in_order(block: Block) -> None:
    """What an op needs moves ahead of it. So ops without results keep their order."""
    placed: dict[Operation, None] = {}
    waiting = list(reversed(block.ops))
    while waiting:
        owners = (operand.owner for operand in waiting[-1].operands)
        inside = (op for op in owners if isinstance(op, Operation) and op.parent is block)
        if missing := [op for op in inside if op not in placed]:
            waiting += reversed(missing)
        else:
            placed.setdefault(waiting.pop())
    block.add_ops([block.detach_op(op) for op in placed])
