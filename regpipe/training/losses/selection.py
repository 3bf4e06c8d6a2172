"""Selecting the loss of a network."""

from regpipe.registration.networks.groupwise import GroupwiseNetwork
from regpipe.registration.networks.network import Network
from regpipe.registration.networks.pairwise.network import PairwiseNetwork
from regpipe.training.config import TrainingConfig
from regpipe.training.datasets.dataset import Sample
from regpipe.training.losses.common import LossTerms
from regpipe.training.losses.groupwise import compute_supervised_loss, compute_unsupervised_loss
from regpipe.training.losses.pairwise import compute_pairwise_loss


def compute_loss_terms(network: Network, sample: Sample, config: TrainingConfig, stage: int) -> LossTerms:
    """Run `network` up to `stage` on a prepared sample, and evaluate that stage's loss."""
    if isinstance(network, PairwiseNetwork):
        return compute_pairwise_loss(network, sample.stack, config, stage)
    assert isinstance(network, GroupwiseNetwork)
    estimates = network(sample.stack, stage)
    if sample.truth and config.spec.is_supervised:
        return compute_supervised_loss(sample.stack, estimates, sample.truth)
    smoothness = config.regularization_weight if stage == len(network.stages) - 1 else config.coarse_smoothness
    return compute_unsupervised_loss(sample.stack, estimates[-1], network.get_spacing(stage), smoothness, config)
