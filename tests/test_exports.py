import ast
import inspect

import elsewise as ew


def test_type_checkers_see_the_names_that_load_lazily():
    source = ast.parse(inspect.getsource(ew))
    imports = [node for node in ast.walk(source) if isinstance(node, ast.ImportFrom)]
    assert sorted(name.asname for node in imports for name in node.names if name.asname) == dir(ew)
