"""The log of what was wrong with one file."""

from etreplay.results.notice import Code, Notice

UNREADABLE_NODE = "left out a half-written or unreadable node"


class Damage:
    """Keeps one warning for each kind of fault, however often it occurs."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.notices: list[Notice] = []
        self._seen: dict[tuple[str, str], tuple[Notice, int]] = {}

    def note(self, code: Code, fault: str, count: int = 1) -> None:
        earlier, total = self._seen.get((code, fault), (None, 0))
        total += count
        notice = Notice(code, f"{self.label}: {fault}{f' ({total:,} times)' if total > 1 else ''}.")
        self._seen[code, fault] = notice, total
        if earlier in self.notices:
            self.notices[self.notices.index(earlier)] = notice
        else:
            self.notices.append(notice)
