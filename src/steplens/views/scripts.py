"""The page's scripts and styles, for a report or a notebook that has no server to fetch them."""

import re
from pathlib import Path

STATIC = Path(__file__).parents[1] / "web" / "static"
_IMPORT = re.compile(r'^import \{([^}]*)\} from "\./([\w-]+)\.js";$', re.M)
_EXPORT = re.compile(r"^export ((?:async )?(?:function\*?|const|class) (\w+))", re.M)


def static_text(name: str) -> str:
    return (STATIC / name).read_text("utf-8")


def bundle(entry: str) -> str:
    """One module of `entry`.js and all that it imports, each of which keeps its own scope.

    The scripts may only import names from one another, and only export declarations.
    """
    imported: dict[str, str] = {}

    def link(name: str) -> str:
        return _IMPORT.sub(replace_import, static_text(f"{name}.js"))

    def replace_import(statement: re.Match[str]) -> str:
        names, module = statement.groups()
        if module not in imported:
            source = link(module)
            exports = ", ".join(name for _, name in _EXPORT.findall(source))
            body = _EXPORT.sub(r"\1", source)
            imported[module] = (
                f'modules["{module}"] = (() => {{\n{body}return {{{exports}}};}})();\n'
            )
        return f'const {{{names.replace(" as ", ": ")}}} = modules["{module}"];'

    main = link(entry)
    return f"const modules = {{}};\n{''.join(imported.values())}{main}"
