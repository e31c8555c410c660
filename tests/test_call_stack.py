"""Nothing looks at the call stack to decide what to compute. Naming a line in a message is fine."""

import ast
import re

from support import ROOT

PACKAGE = ROOT / "lightning_scalegnn"
SOURCES = [*PACKAGE.rglob("*.py"), *(ROOT / "kernels").rglob("*.py")]
READS_FRAMES = re.compile(
    r"\b(_getframe|_getframemodulename|_current_frames|currentframe|getouterframes|inspect\.stack|walk_stack|walk_tb"
    r"|extract_stack|format_stack|setprofile|settrace|tb_frame|gi_frame|f_back|f_code|f_globals|f_locals)\b"
)


def test_only_modules_that_name_a_line_read_frames():
    found = {str(path.relative_to(ROOT)) for path in SOURCES if READS_FRAMES.search(path.read_text())}
    allowed = ["utils/callsite.py", "strategy/launch/stalls.py", "strategy/users_loaders.py", "cli/mistakes.py"]
    assert found == {f"lightning_scalegnn/{name}" for name in allowed}


def keeps_a_line(path):
    """Whether it asks for the user's line other than to put it straight into a text."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    in_texts = {inner for node in nodes if isinstance(node, ast.JoinedStr) for inner in ast.walk(node)}
    calls = [node for node in nodes if isinstance(node, ast.Call) and node not in in_texts]
    return any(ast.unparse(call.func).rpartition(".")[2] in ("callsite", "users_line") for call in calls)


def test_each_module_that_keeps_a_line_is_documented():
    section = (ROOT / "docs" / "architecture.md").read_text().partition("## The call stack")[2].partition("\n## ")[0]
    keeping = {str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.py") if keeps_a_line(path)}
    assert "comm/channel.py" in keeping
    assert keeping - set(re.findall(r"`([\w/]+\.py)`", section)) == set()
