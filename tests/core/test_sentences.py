"""A topic that is raised once a year must not fail for want of a fact when it is put in words."""

import ast
from pathlib import Path
from string import Formatter

import guestinit
from guestinit.status import sentences

RAISERS = {"why", "because", "blocked", "also", "above_all"}
OF_ANY_VOLUME = {"name", "mountpoint", "here", "remounting", "accepting"}
WORDINGS = sentences.STANDINGS | sentences.UNMOVED
TEXTS = sentences.PHRASES | {topic: "".join(each) for topic, each in WORDINGS.items()}


def name_of(call):
    return getattr(call.func, "attr", None) or getattr(call.func, "id", None)


def strings(node, function):
    """That an expression may give, by way of its function's variables."""
    if isinstance(node, ast.Constant):
        return {node.value}
    if isinstance(node, ast.Name):
        assignments = (n for n in ast.walk(function) if isinstance(n, (ast.Assign, ast.AnnAssign)))
        parts = [n.value for n in assignments if ast.unparse(n).lstrip("(").startswith(node.id)]
    else:
        parts = [n for n in ast.iter_child_nodes(node) if n is not getattr(node, "test", None)]
    return {text for part in parts for text in strings(part, function) if isinstance(text, str)}


def uses():
    for path in Path(guestinit.__file__).parent.rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        for function in (node for node in nodes if isinstance(node, ast.FunctionDef)):
            calls = [node for node in ast.walk(function) if isinstance(node, ast.Call)]
            bound = {k.arg for call in calls if name_of(call) == "partial" for k in call.keywords}
            for call in (call for call in calls if name_of(call) in RAISERS):
                for topic in strings(call.args[0], function):
                    yield topic, bound | {keyword.arg for keyword in call.keywords}


def test_every_topic_is_raised_and_with_the_facts_that_its_words_need():
    raised = [*uses()]
    assert {topic for topic, _ in raised} == TEXTS.keys()
    for topic, facts in raised:
        gaps = {gap.split(".")[0] for _, gap, _, _ in Formatter().parse(TEXTS[topic]) if gap}
        assert gaps <= facts | OF_ANY_VOLUME, topic
