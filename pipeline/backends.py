"""Builds the stages of the job's back end. Each is imported only where it runs."""

from mmbatch.pipeline.protocol import Backend, Preparer, Setup


def make_preparer(setup: Setup, number: int) -> Preparer:
    """`number` counts the decode workers of this host.

    The first waits to see whether the store holds every item. Not so on a remote cluster: a worker
    in both roles must import transformers now, while no other thread does.
    """
    if setup.backend == "engine" and not number and not setup.remote:
        return _preparer(setup)
    from mmbatch.pipeline.media.isolated import DECODER

    DECODER.start()  # it comes up during the imports below
    preparer = _preparer(setup)
    preparer.expect_media()
    return preparer


def _preparer(setup: Setup) -> Preparer:
    if setup.backend == "server":
        from mmbatch.pipeline.server.prepare import ServerPreparer

        return ServerPreparer(setup)
    if setup.backend == "transformers":
        from mmbatch.pipeline.plain.prepare import PlainPreparer

        return PlainPreparer(setup)
    from mmbatch.pipeline.stages.prepare import PrepareStage

    return PrepareStage(setup)


def make_backend(setup: Setup, number: int, gpu: int) -> Backend:
    """`number` counts the model workers of this host, and `gpu` the GPUs that this one sees."""
    if setup.backend == "server":
        from mmbatch.pipeline.server.backend import ServerBackend

        return ServerBackend(setup)
    if setup.generic:
        setup = _checked(setup, gpu)
    if setup.backend == "transformers":
        from mmbatch.pipeline.plain.backend import PlainBackend

        return PlainBackend(setup, gpu)
    from mmbatch.pipeline.stages.replica import Replica

    return Replica(setup, number, gpu)


def _checked(setup: Setup, gpu: int) -> Setup:
    """The setup as it is, if the generic family passes its check on this device."""
    from mmbatch.pipeline.plain.fitness import generic_obstacle

    obstacle = generic_obstacle(setup, gpu)
    return setup.fallen_back(obstacle) if obstacle else setup
