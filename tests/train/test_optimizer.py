import copy

import torch

from ppl_models.train.optimizer import FusedAdamW, ParamGroup


def test_matches_torchs_adamw_with_a_global_clip():
    ours = torch.nn.Linear(3, 2)
    theirs = copy.deepcopy(ours)
    fused = FusedAdamW(ours, {ours.weight: ParamGroup(0.2, 0.3), ours.bias: ParamGroup(0.02)})
    fused.scale_learning_rates(0.5)
    groups = [
        {"params": [theirs.weight], "lr": 0.1, "weight_decay": 0.3},
        {"params": [theirs.bias], "lr": 0.01},
    ]
    plain = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0.01)
    for scale in (100, 0.01, 5):
        inputs = scale * torch.randn(4, 3)
        for network in (ours, theirs):
            network(inputs).square().sum().backward()
        fused()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        plain.step()
        plain.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
