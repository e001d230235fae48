"""Warning about a user's rule whose operator name is misspelt, and which would never be applied."""

from difflib import get_close_matches

from etreplay.operators import rules
from etreplay.results.notice import Notice
from etreplay.text import excerpt
from etreplay.torch_private import dispatcher
from etreplay.trace.model import Trace


def unused_rules(trace: Trace, has_imports: bool) -> list[Notice]:
    """Without --import, rules may be left from other work in a notebook, and only a near miss is reported."""
    unknown = sorted(name for name in rules.names_in_user_rules() if not _is_registered(name))
    if not unknown:
        return []
    called = {schema.partition("(")[0] for schema in {node.schema for node in trace.nodes} if schema}
    called |= {name.partition(".")[0] if "." in name else f"{name}.default" for name in called}
    notices = []
    for name in unknown:
        meant = get_close_matches(name, called, 1, 0.85)
        if name not in called and (meant or has_imports):
            hint = f"Did you mean {excerpt(meant[0])}?" if meant else "Check its spelling."
            message = f"A rule is for {excerpt(name)}, which neither this trace nor torch has. {hint}"
            notices.append(Notice("unused_rule", message))
    return notices


def _is_registered(rule_name: str) -> bool:
    name, _, overload = rule_name.partition(".")
    known = {each or "default" for each in dispatcher.overloads_of(name)}
    return overload in known if overload else bool(known)
