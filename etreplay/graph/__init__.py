"""Choose the ops to run, recover dataflow and match collectives: the DAG."""
