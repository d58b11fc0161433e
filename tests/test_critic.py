import pytest
import torch

import tiny
from critic import Critic
from tiny import FAMILIES, close


def trained_critic(family="llama", **changes):
    critic = Critic(tiny.language_model(family, **changes).base_model)
    torch.nn.init.normal_(critic.value_head.weight)
    torch.nn.init.ones_(critic.value_head.bias)
    return critic


@pytest.mark.parametrize("family", FAMILIES)
def test_each_value_is_of_the_state_before_its_action(family):
    critic, batch = trained_critic(family), tiny.batch()
    expected = torch.zeros(batch.action_mask.shape)
    for row, episode in enumerate(batch.episodes):
        for t in range(len(episode.response_ids)):
            state = torch.tensor([episode.prompt_ids + episode.response_ids[:t]])
            expected[row, t] = critic.value_head(critic.backbone(state).last_hidden_state[0, -1])
    close(critic(*batch.inputs), expected)


def test_changing_an_action_leaves_its_own_value():
    critic, (sequences, mask, actions) = trained_critic(), tiny.batch([(3, 6)]).inputs
    changed = sequences.clone()
    changed[0, -3] += 1
    differs = critic(sequences, mask, actions) != critic(changed, mask, actions)
    assert differs[0].tolist() == [False] * 4 + [True] * 2


def test_a_fresh_critic_is_zero_float32_and_has_no_lm_head(tmp_path):
    critic = Critic.from_pretrained(tiny.save(tmp_path, tiny.language_model().bfloat16()))
    assert not critic(*tiny.batch().inputs).any()
    assert {p.dtype for p in critic.parameters()} == {torch.float32}
    assert not any("lm_head" in name for name in critic.state_dict())


def test_the_head_computes_in_float32_and_without_dropout():
    critic, inputs = trained_critic("gpt2", resid_pdrop=0.5).train(), tiny.batch().inputs
    with torch.autocast("cpu", torch.bfloat16):
        values = critic(*inputs)
        assert torch.equal(values, critic(*inputs))
    assert values.dtype == torch.float32 and not torch.equal(values, values.bfloat16().float())
