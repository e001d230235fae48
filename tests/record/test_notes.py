"""Which node a note of the recorder's belongs to."""

from types import SimpleNamespace

from etreplay.recorder.observe.annotate import NOTE_MARK, Note, _noted_nodes


def test_a_collective_keeps_its_own_note_when_gloo_has_scrambled_the_parents():
    name = "c10d::allreduce_"
    rows = [(1, name, 0), (2, f"{NOTE_MARK}0", 1), (3, name, 1), (4, f"{NOTE_MARK}1", 1)]
    nodes = {id: SimpleNamespace(id=id, name=own, parent=parent, thread=1) for id, own, parent in rows}
    notes = {0: Note(name, attrs={"reduce_op": "sum"}), 1: Note(name, attrs={"reduce_op": "max"})}
    found = _noted_nodes(SimpleNamespace(nodes=nodes), notes)
    assert [(node.id, note.attrs["reduce_op"]) for node, note in found] == [(1, "sum"), (3, "max")]
