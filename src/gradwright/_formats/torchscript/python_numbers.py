"""Python's arithmetic, written in TorchScript's. These are compiled into the shipped file.

A check comes before or after TorchScript's own operator. The other functions take an operator's place.
"""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    Scalar = float
else:
    # An int or a float, known only at run time, as from `.item()`.
    Scalar = int | float | complex


def is_int(number: Scalar) -> bool:
    # Asked about `number` itself, TorchScript would narrow it to a type that its operators don't take.
    return isinstance(-number, int)


def check_divisor(divisor: Scalar) -> None:
    if float(divisor) == 0.0:
        raise ZeroDivisionError("division by zero")


def check_unwrapped(result: Scalar, estimate: float) -> None:
    """`estimate` is the same operation on floats. An integer that has wrapped around is off by at least 2**64."""
    if abs(float(result) - estimate) > 9e18:
        raise OverflowError("an integer needs more than 64 bits")


def check_whole(number: Scalar) -> None:
    if not is_int(number) and not abs(float(number)) < 9223372036854775808.0:
        raise OverflowError("a float that is made an integer is not finite, or needs more than 64 bits")


def check_digits(number: Scalar) -> None:
    """`number` is used as a float, where Python has an integer."""
    if abs(float(number)) >= 9007199254740992.0:
        raise OverflowError("an integer needs more than the 53 bits of a float")


def check_quotient(left: Scalar, right: Scalar) -> None:
    if is_int(left) and is_int(right):
        check_digits(max(abs(float(left)), abs(float(right))))


def check_comparison(left: Scalar, right: Scalar) -> None:
    """An int and a float may be equal only through rounding."""
    if int(is_int(left)) != int(is_int(right)) and float(left) == float(right):
        check_digits(left)


def check_defined(result: Scalar, first: Scalar, last: Scalar) -> None:
    """Python raises for a NaN made from numbers, and for an inf made from finite ones."""
    if not math.isfinite(float(result)):
        # In conda's builds of torch, TorchScript's `isnan` and `isinf` give an int, which no `if` takes.
        from_nan = not abs(float(first)) + abs(float(last)) >= 0.0
        from_inf = not (math.isfinite(float(first)) and math.isfinite(float(last)))
        if not (from_nan or (from_inf and abs(float(result)) >= 0.0)):
            raise ValueError("a function of numbers is undefined or overflows")


def float_mod(left: Scalar, right: Scalar) -> float:
    check_divisor(right)
    rest = math.fmod(float(left), float(right))
    if rest != 0.0 and (rest < 0.0) != (float(right) < 0.0):
        rest += float(right)
    return rest


def float_floordiv(left: Scalar, right: Scalar) -> float:
    check_divisor(right)
    rest = math.fmod(float(left), float(right))
    quotient = (float(left) - rest) / float(right)
    if rest != 0.0 and (rest < 0.0) != (float(right) < 0.0):
        quotient -= 1.0
    # It is whole but for rounding. TorchScript's `//` takes the floor.
    floor = quotient // 1.0
    return floor + 1.0 if quotient - floor > 0.5 else floor


def int_floordiv(left: int, right: int) -> int:
    check_divisor(right)
    if right == -1:
        # For the least integer, the processor would end the process.
        quotient = -left
        check_unwrapped(quotient, -float(left))
    else:
        quotient = left // right
    return quotient


def int_mod(left: int, right: int) -> int:
    check_divisor(right)
    return 0 if right == -1 else left - left // right * right


def any_floordiv(left: Scalar, right: Scalar) -> Scalar:
    result: Scalar = left
    if is_int(left) and is_int(right):  # noqa: SIM108
        result = int_floordiv(int(left), int(right))
    else:
        result = float_floordiv(left, right)
    return result


def any_mod(left: Scalar, right: Scalar) -> Scalar:
    result: Scalar = left
    if is_int(left) and is_int(right):  # noqa: SIM108
        result = int_mod(int(left), int(right))
    else:
        result = float_mod(left, right)
    return result


def float_min(left: Scalar, right: Scalar) -> float:
    return float(right) if float(right) < float(left) else float(left)


def float_max(left: Scalar, right: Scalar) -> float:
    return float(right) if float(right) > float(left) else float(left)


def any_min(left: Scalar, right: Scalar) -> Scalar:
    return right if right < left else left


def any_max(left: Scalar, right: Scalar) -> Scalar:
    return right if right > left else left


def any_neg(number: Scalar) -> Scalar:
    """TorchScript's operators on one `Scalar` cut an int to 32 bits."""
    return number * -1


def any_abs(number: Scalar) -> Scalar:
    return number * -1 if number < 0 else number


def any_floor(number: Scalar) -> int:
    return int(number) if is_int(number) else math.floor(float(number))


def any_ceil(number: Scalar) -> int:
    return int(number) if is_int(number) else math.ceil(float(number))


def as_float(whole: int) -> float:
    """For a constant. A saved file has a whole float of over ten digits as an int."""
    return float(whole)


def int_lshift(left: int, right: int) -> int:
    if right < 0:
        raise ValueError("negative shift count")
    result = left << min(right, 63)
    check_unwrapped(result, float(left) * 2.0 ** min(right, 100))
    return result


def int_rshift(left: int, right: int) -> int:
    if right < 0:
        raise ValueError("negative shift count")
    return left >> min(right, 63)


def int_sum(items: list[int]) -> int:
    """TorchScript's has 32 bits."""
    total, estimate = 0, 0.0
    for item in items:
        total, estimate = total + item, estimate + float(item)
    check_unwrapped(total, estimate)
    return total


def int_factorial(number: int) -> int:
    if number > 20:
        raise OverflowError("an integer needs more than 64 bits")
    return math.factorial(number)


def wide_tensor(items: list[float]) -> Tensor:
    """`torch.tensor` would round the items to the default dtype first."""
    made = torch.empty([len(items)], dtype=torch.float64)
    for index in range(len(items)):
        made.select(0, index).fill_(items[index])
    return made


def wide_matrix(rows: list[list[float]]) -> Tensor:
    return torch.stack([wide_tensor(row) for row in rows]) if len(rows) > 0 else wide_tensor([])


def tensor_as(
    wide: Tensor, dtype: torch.dtype | None, device: torch.device | None, requires_grad: bool = False
) -> Tensor:
    kind = torch.empty([0]).dtype if dtype is None else dtype
    place = torch.empty([0]).device if device is None else device
    return wide.to(place, kind, copy=True).requires_grad_(requires_grad)
