"""`describe` says on stderr what it left out, and its output stays fit for a pipe."""

import json

COGVIDEOX = {"_class_name": "CogVideoXTransformer3DModel", "use_rotary_positional_embeddings": True}


def describe(cli, config, options=""):
    (cli.folder / "given.json").write_text(json.dumps(config))
    result = cli(f"describe given.json --json {options}")
    return json.loads(result.stdout), result.stderr.splitlines()


def test_a_key_that_is_not_read_is_refused_until_an_option_settles_it(cli):
    config = {"model_type": "llama", "swa_rope_theta": 500}
    model, lines = describe(cli, config, "--theta 500")
    assert (model["ropes"][0]["theta"], lines) == (500, [])
    refusal = cli.refusal("describe given.json", status=1)
    assert '"swa_rope_theta" is 500' in refusal
    assert "--theta" in refusal


def test_z_images_axes_are_read(cli):
    config = {"_class_name": "ZImageTransformer2DModel", "dim": 3840, "n_heads": 30}
    config |= {"axes_dims": [64, 40, 24], "rope_theta": 256.0}
    model, lines = describe(cli, config, "--pairing interleaved --head-dim 128")
    assert ([rope["split"] for rope in model["ropes"]], lines) == ([[32, 20, 12]], [])


def test_only_the_first_cogvideox_is_said_to_have_a_trained_grid(cli):
    model, (line,) = describe(cli, COGVIDEOX)
    assert model["ropes"][0]["trained_grid"] == [30, 45]
    assert "30 x 45" in line
    assert "fractional positions" in line

    model, lines = describe(cli, {**COGVIDEOX, "patch_size_t": 2})
    assert "trained_grid" not in model["ropes"][0]
    assert lines == []


def test_the_table_shows_the_models_norm_and_order_of_channels(cli):
    describe(cli, {"model_type": "persimmon"})
    assert "per_head,layer,bias" in cli("describe given.json").stdout
    describe(cli, {"model_type": "deepseek_v3"})
    assert "interleaved_to_half" in cli("describe given.json").stdout


def test_any_pairing_replaces_the_configs(cli):
    model, _ = describe(cli, {"model_type": "llama"}, "--pairing interleaved_to_half")
    (rope,) = model["ropes"]
    assert (rope["pairing"], rope["interleaved"]) == ("interleaved_to_half", True)
    model, _ = describe(cli, {"model_type": "llama"}, "--pairing half_by_axis --split 32,32")
    assert model["ropes"][0]["model_pairing"] == "half_by_axis"


def test_a_folder_in_mistrals_own_format_is_read(cli):
    params = {"dim": 64, "n_layers": 1, "n_heads": 4, "n_kv_heads": 2, "head_dim": 16}
    params |= {"hidden_dim": 128, "norm_eps": 1e-5, "rope_theta": 500}
    (cli.folder / "model").mkdir()
    (cli.folder / "model" / "params.json").write_text(json.dumps(params))
    (rope,) = json.loads(cli("describe model --json").stdout)["ropes"]
    assert (rope["head_dim"], rope["theta"], rope["interleaved"]) == (16, 500, True)
