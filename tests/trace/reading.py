from etreplay.trace.job import open_job


def read(path, **options):
    job = open_job(path, **options)
    return job.read(job.ranks[0])


def read_bytes(data, folder, name="trace.json"):
    (folder / name).write_bytes(data)
    return read(folder / name)


def outline(trace):
    """All that a graph is built from."""
    return [
        (n.id, n.name, n.schema, n.parent and n.parent.id, n.thread, n.scope, repr(n.inputs), repr(n.outputs))
        for n in trace.nodes
    ]


def codes(trace):
    return {notice.code for notice in trace.warnings}


def named(trace, name):
    return next(node for node in trace.nodes if node.name == name)
