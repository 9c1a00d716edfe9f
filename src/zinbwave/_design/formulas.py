"""What a formula says, and whether one from a file may be run."""

import ast
import re
from collections.abc import Collection
from typing import Any

from formulaic import Formula, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.transforms import TRANSFORMS
from formulaic.utils.code import sanitize_variable_names

_CONTRASTS = ("treatment", "sum", "helmert", "poly", "diff", "SAS")
_ARITHMETIC = ("log", "log2", "log10", "log1p", "exp", "sqrt", "square", "abs", "minimum", "maximum", "clip")
#: All that a stored formula may call.
PLAIN_TRANSFORMS = frozenset(
    (
        "C",
        "I",
        "log",
        "log2",
        "log10",
        "exp",
        "bs",
        "cr",
        "cc",
        "cs",
        "poly",
        "center",
        "scale",
        "standardize",
    )
).union(
    ("Treatment", "Sum", "Helmert", "Poly", "Diff"),
    (f"contr.{name}" for name in _CONTRASTS),
    (f"np.{name}" for name in _ARITHMETIC),
)
_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.List, ast.Tuple)
_LEAVES = (ast.Constant, ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.Load)
#: A term such as `(1 | donor)` or `(x || donor)`, with any plus sign before it. Calls such as `I(a | b)` do not match.
_BRACKETED = r"(?:[^()|]|\([^()]*\))*"
_RANDOM_EFFECT = re.compile(rf"(?:^|(?<=~)|\+)\s*\(({_BRACKETED})\|+({_BRACKETED})\)(?=\s*(?:[-+]|$))")
_RANDOM_EFFECTS_SUPPORTED = (
    "The one supported random effect is a single `(1 | column)` in the `design` of `zw.tl.rank_genes_weighted`. It means "
    "`sample_key=column`, which also allows for slopes that vary between samples. Write any other factor as a fixed "
    "effect, as in `~ batch + group`; of nested factors, name the outermost."
)


def split_random_intercept(formula: str) -> tuple[str, str | None]:
    """The formula without its term `(1 | column)`, and that column; None if it has no random effect."""
    if not isinstance(formula, str) or not (terms := _RANDOM_EFFECT.findall(formula)):
        return formula, None
    effect, factor = map(str.strip, terms[0])
    if len(terms) > 1 or effect != "1" or not re.fullmatch(r"`[^`]+`|[\w.]+", factor):
        raise ValueError(
            f"`design={formula!r}` has an unsupported random effect. {_RANDOM_EFFECTS_SUPPORTED}"
        )
    fixed = _RANDOM_EFFECT.sub("", formula).strip().removeprefix("~").strip().removeprefix("+").strip()
    return f"~ {fixed or 1}", factor.strip("`")


def parse(formula: str, argument: str) -> SimpleFormula:
    """Nothing is evaluated."""
    usage = f'`{argument}` must be a one-sided formula such as "~ batch + `cell type`"; got {formula!r}.'
    if not isinstance(formula, str):
        raise TypeError(usage)
    if _RANDOM_EFFECT.search(formula):
        raise ValueError(f"`{argument}={formula!r}` has a random effect. {_RANDOM_EFFECTS_SUPPORTED}")
    try:
        parsed = Formula(formula)
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(usage) from error
    if not isinstance(parsed, SimpleFormula):
        raise ValueError(usage)
    return parsed


def is_computed(factor: Any) -> bool:
    return bool(factor.eval_method.value == "python")


def syntax(factor: Any) -> tuple[ast.expr, dict[str, str]]:
    """The tree that formulaic runs for a computed factor, and the columns behind its stand-ins for quoted names."""
    quoted: dict[str, str] = {}
    return ast.parse(sanitize_variable_names(factor.expr, {}, quoted), mode="eval").body, quoted


def factor_variables(factor: Any) -> frozenset[str]:
    """The columns that it reads. formulaic's own list splits "orig.ident", and misses x in "scale(x)"."""
    if not is_computed(factor):
        return frozenset([factor.expr] if factor.eval_method.value == "lookup" else [])
    tree, quoted = syntax(factor)
    nodes = list(ast.walk(tree))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    functions = [call.func for call in calls]
    owners = [node.value for node in nodes if isinstance(node, ast.Attribute)]
    functions += [each for call in calls if getattr(call.func, "attr", "") == "astype" for each in call.args]
    return frozenset(
        quoted.get(node.id, node.id)
        for node in nodes
        if isinstance(node, ast.Name)
        and node not in functions
        and not (node in owners and node.id in TRANSFORMS)
    )


def term_variables(term: Any) -> frozenset[str]:
    return frozenset().union(*map(factor_variables, term.factors))


def variables_by_term(formula: str, argument: str = "design") -> list[frozenset[str]]:
    return [term_variables(term) for term in parse(formula, argument) if term.degree]


def formula_variables(formula: str, argument: str = "design") -> set[str]:
    return set().union(*variables_by_term(formula, argument))


def trusted_formula(stored: object, key: str, retyped: Collection[str] = ()) -> str:
    """A formula from `uns[key]`. formulaic runs formulas as Python, and whoever wrote the file wrote this one."""
    formula = str(stored)
    factors = [factor for term in parse(formula, f"uns[{key!r}]") for factor in term.factors]
    if formula not in retyped and not all(
        _is_plain(syntax(each)[0]) for each in factors if is_computed(each)
    ):
        raise ValueError(
            f"The formula {formula!r} in `uns[{key!r}]` holds Python beyond columns, operators and the usual "
            "transforms, and code from a file is not run. If you trust it, pass it again as `design`."
        )
    return formula


def _is_plain(node: ast.AST) -> bool:
    """Any name that is not called must be a column, or `factor_variables` leads to an error before it is run."""
    match node:
        case ast.Call(func=function, args=arguments, keywords=keywords):
            if (name := ast.unparse(function)) not in PLAIN_TRANSFORMS:
                return False
            # formulaic pastes the text of such a call between double quotes, and runs that too.
            pasted = getattr(TRANSFORMS.get(name), "__is_stateful_transform__", False)
            return (
                not (pasted and set(ast.unparse(node)) & set('"\\'))
                and all(each.arg is not None and not each.arg.startswith("_") for each in keywords)
                and all(map(_is_plain, [*arguments, *(each.value for each in keywords)]))
            )
        case ast.Attribute():
            return ast.unparse(node) in PLAIN_TRANSFORMS
        case ast.Name():
            return True
        case _ if isinstance(node, _OPERATIONS):
            return all(map(_is_plain, ast.iter_child_nodes(node)))
    return isinstance(node, _LEAVES)
