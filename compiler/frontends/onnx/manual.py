"""Prints the operator table of docs/operators.md: python -m stridec.frontends.onnx.manual"""

from collections import defaultdict

from stridec.frontends.onnx.operators import OPERATORS


def format_operator_table() -> str:
    rows: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for name, operator in sorted(OPERATORS.items()):
        rows[operator.family.capitalize(), operator.remark].append(name)
    lines = [f"| {family} | {', '.join(names)} | {remark} |" for (family, remark), names in sorted(rows.items())]
    return "\n".join(["| Family | Operators | Remarks |", "|---|---|---|", *lines])


if __name__ == "__main__":
    print(format_operator_table())
