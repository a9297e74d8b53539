"""The explorer's one page, with its styles and scripts inside it."""

import jinja2


def explorer_html() -> str:
    loader = jinja2.PackageLoader("elsewise.explorer")
    return jinja2.Environment(loader=loader, autoescape=True).get_template("explorer.html").render()
