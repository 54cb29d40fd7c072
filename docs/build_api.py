"""Generate api.md from the docstrings: `python docs/build_api.py`.

A *family* is a classifier and its regressor. It has one section, which lists everything that they define or inherit.
An entry that is not identical in both has a *qualifier* after its name: " (classifier)" or " (regressor)".
"""

import inspect
import re
from pathlib import Path

import boscage
from boscage import diagnostics, evaluation, plots

OUTPUT_PATH = Path(__file__).with_name("api.md")
GUIDE_BY_FAMILY = {
    "GradientBoosting": "boosting.md",
    "RandomForest": "forests.md",
    "ExtraTrees": "forests.md",
    "DecisionTree": "forests.md",
    "Bagging": "bagging.md",
    "AdaBoost": "adaboost.md",
    "Voting": "stacking.md",
    "Stacking": "stacking.md",
    "AutoEnsemble": "auto-ensemble.md",
    "Cascade": "cascade.md",
    "Converted": "convert.md",
}
# Descriptions of the methods that scikit-learn defines, whose own docstrings vary with its version.
SKLEARN_METHOD_DESCRIPTIONS = {
    "fit_transform": "Call `fit`, and return `transform(X)`.",
    "get_metadata_routing": "Return the configuration of scikit-learn's metadata routing.",
    "get_params": "Return the parameters by name. With `deep`, include those of nested estimators.",
    "score": "Return the accuracy of a classifier, or the R² of a regressor, on `X` and `y`.",
    "set_output": 'Set the type that `transform` returns: "default", "pandas" or "polars".',
    "set_params": "Set parameters by name, and return the estimator.",
}
INTRODUCTION = """# API reference

<!-- Built from the docstrings by docs/build_api.py. Edit those, and run it again. -->

Every name is imported from `boscage`, unless its heading is a module. A classifier and its regressor share one section,
in which "(classifier)" or "(regressor)" marks an entry that applies to only one of them. An attribute that ends in `_`
exists after `fit`. [Data in](data.md) says what `X`, `y`, `sample_weight` and `groups` may be."""

_SUFFIX_PATTERN = re.compile("(Classifier|Regressor)$")
_FIELD_PATTERN = re.compile(r"^(\w+(?:, \w+)*) : (.*)((?:\n    .*)*)", re.MULTILINE)
_REQUEST_METHOD_PATTERN = re.compile(r"set_(\w+)_request")


def build_reference():
    """Return the Markdown text of the API reference."""
    public_objects = [getattr(boscage, name) for name in boscage.__all__]
    classes = [item for item in public_objects if inspect.isclass(item)]
    exceptions = [cls for cls in classes if issubclass(cls, Exception)]

    classes_by_title = {family: [] for family in GUIDE_BY_FAMILY}
    for cls in classes:
        if cls not in exceptions:
            classes_by_title.setdefault(_SUFFIX_PATTERN.sub("", cls.__name__), []).append(cls)
    sections = {title: build_class_section(title, members) for title, members in classes_by_title.items()}
    sections["Functions"] = [format_function(item) for item in public_objects if inspect.isfunction(item)]
    sections["Errors"] = [f"- `{cls.__name__}`: {collapse_whitespace(cls.__doc__)}" for cls in exceptions]
    for module in diagnostics, plots:
        functions = [item for name, item in inspect.getmembers(module, inspect.isfunction) if name != "require_extra"]
        sections[module.__name__] = [collapse_whitespace(module.__doc__), *map(format_function, functions)]
    evaluation_summary = collapse_whitespace(evaluation.__doc__.split("\n\n")[0])
    sections[evaluation.__name__] = [evaluation_summary, format_function(evaluation.evaluate)]

    blocks = [INTRODUCTION, " · ".join(map(format_section_link, sections))]
    blocks += [block for title, body in sections.items() for block in (f"## {title}", *body)]
    return re.sub(r"(?m)^(- .*)\n\n(?=- )", r"\1\n", "\n\n".join(blocks)) + "\n"  # join adjacent items into one list


def build_class_section(title, classes):
    """Return the Markdown blocks for `classes`: the estimators of one family, or a single other class."""
    blocks = [f"- `{cls.__name__}`: {get_summary(cls)}" for cls in classes]
    if _SUFFIX_PATTERN.search(classes[0].__name__):
        blocks.append(f"[Guide]({GUIDE_BY_FAMILY[title]})")
    parameters = sorted(merge_entries(classes, list_parameters), key=lambda entry: entry[1] != "required")
    blocks += [f"### {title} parameters", format_table(("Parameter", "Default", "Values", "Meaning"), parameters)]
    if attributes := sorted(merge_entries(classes, list_attributes)):
        blocks += [f"### {title} attributes", format_table(("Attribute", "Type", "Meaning"), attributes)]
    methods = sorted(merge_entries(classes, list_methods), key=lambda entry: entry[0].partition("(")[0])
    return [*blocks, f"### {title} methods", *(f"- {label}: {description}" for label, description in methods)]


def merge_entries(classes, list_entries):
    """Return the entries that all `classes` share, then each class's other entries with a qualifier after the label.

    An entry is a tuple of strings that starts with its label. `list_entries(cls)` returns those of one class.
    """
    entry_lists = [list_entries(cls) for cls in classes]
    shared_entries = [entry for entry in entry_lists[0] if all(entry in entries for entries in entry_lists)]
    return shared_entries + [
        (f"{entry[0]} ({_SUFFIX_PATTERN.search(cls.__name__)[0].lower()})", *entry[1:])
        for cls, entries in zip(classes, entry_lists, strict=True)
        for entry in entries
        if entry not in shared_entries
    ]


def parse_fields(cls):
    """Return (names, values or type, description) for each `name : values` entry in the docstring of `cls`."""
    fields = _FIELD_PATTERN.findall(inspect.getdoc(cls))
    return [(names.split(", "), values, collapse_whitespace(description)) for names, values, description in fields]


def list_parameters(cls):
    """Return (label, defaults, allowed values, description) for the constructor parameters of `cls`."""
    defaults = {name: format_default(item.default) for name, item in inspect.signature(cls).parameters.items()}
    return [
        (format_code_list(names), ", ".join(defaults[name] for name in names), values, description)
        for names, values, description in parse_fields(cls)
        if not names[0].endswith("_")
    ]


def list_attributes(cls):
    """Return (label, type, description) for the fitted attributes and the other public properties of `cls`."""
    entries = [(format_code_list(names), *columns) for names, *columns in parse_fields(cls) if names[0].endswith("_")]
    for name, member in inspect.getmembers(cls, lambda member: isinstance(member, property)):
        if not name.startswith("_") and not name.endswith("_"):
            entries.append((f"`{name}`", "property", collapse_whitespace(member.__doc__ or "")))
    return entries


def list_methods(cls):
    """Return (label, description) for the public methods of `cls`, including the inherited ones."""
    entries = []
    for name, method in inspect.getmembers(cls, inspect.isroutine):
        if match := _REQUEST_METHOD_PATTERN.fullmatch(name):
            description = f"Set which arguments of `{match[1]}` scikit-learn's metadata routing passes to it."
            entries.append((f"`{name}(**requests)`", description))
        elif not name.startswith("_"):
            entries.append((f"`{format_signature(method)}`", get_method_description(cls, name)))
    return entries


def get_method_description(cls, name):
    """Return the first docstring of the method `name` in the MRO of `cls`, ignoring those from scikit-learn."""
    for base in cls.__mro__:
        method = getattr(base, name) if name in vars(base) else None
        if method and method.__module__.startswith("boscage.") and method.__doc__:
            return collapse_whitespace(method.__doc__)
    return SKLEARN_METHOD_DESCRIPTIONS.get(name, "")


def get_summary(cls):
    """Return the part of the class docstring before "Parameters", on one line."""
    return collapse_whitespace(inspect.getdoc(cls).partition("\nParameters\n")[0])


def format_function(function):
    return f"- `{format_signature(function)}`: {collapse_whitespace(function.__doc__ or '')}".removesuffix(": ")


def format_signature(function):
    """Format the name and parameters of `function`, without `self` and annotations."""
    parameters = [item for item in inspect.signature(function).parameters.values() if item.name != "self"]
    signature = inspect.Signature([item.replace(annotation=item.empty) for item in parameters])
    return function.__name__ + str(signature).replace("'", '"')


def format_default(default):
    """Format a default value as code with double quotes, truncating a float after three decimals."""
    if default is inspect.Parameter.empty:
        return "required"
    return "`" + re.sub(r"(?<=\.\d{3})\d+", "…", repr(default)).replace("'", '"') + "`"


def format_table(header, rows):
    lines = [header, ("---",) * len(header), *rows]
    return "\n".join("| " + " | ".join(value.replace("|", r"\|") for value in line) + " |" for line in lines)


def collapse_whitespace(text):
    return " ".join(text.split())


def format_code_list(items):
    return ", ".join(f"`{item}`" for item in items)


def format_section_link(title):
    anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
    return f"[{title}](#{anchor})"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(build_reference(), encoding="utf-8", newline="\n")
