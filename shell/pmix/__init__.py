"""The PMIx server of one job on one node, which is how Open MPI's tasks find one another.

libpmix starts threads and differs from job to job, so it runs in a helper process, and only in a job
that wants it. The shell (plugins/pmix.py) listens on loopback, gives that address to the tasks, and
starts the helper when the first one connects. libpmix cannot take over a socket, so the helper
relays each connection to the port that libpmix opens (relay.py).

Waiting has two more uses. The task has loaded its own libpmix by then, which is the best one to serve
it with (search.py). And if there is none, the job can be failed, where Open MPI, finding no server,
would make each task a world of its own. The price is that tasks wait for the helper's imports. So it
uses `_socket`, `_signal`, `_thread` and `_queue` without their wrappers, which would take 5 ms.

    task --TCP--> helper: relay, libpmix, server.py --protocol.py--> shell --> the other nodes' shells
"""
