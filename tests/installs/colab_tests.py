"""Prints the tests that `make colab` runs: those that depend on Keras's or TensorFlow's version.

They are listed by name, so they may move between folders. A name that is gone is an error.
"""

import sys
from pathlib import Path

FILES = [
    "test_by_hand.py",
    "test_colab.py",
    "test_convert.py",
    "test_copies.py",
    "test_hub_convert.py",
    "test_hub_maps.py",
    "test_hub_generation.py",
    "test_keras_layers.py",
    "test_keras_parity.py",
    "test_keras_private.py",
    "test_projections.py",
    "test_start.py",
    "test_inside_a_call.py",
    "test_finding.py",
]
FUNCTIONS = [
    # Saving and loading
    "test_config_round_trip",
    "test_a_quantized_block_loads",
    "test_every_weight_is_restored",
    "test_a_score_s_own_sublayers_are_built_saved_and_loaded",
    "test_a_shared_attention_loads_as_one_layer",
    "test_twins_of_one_name_load_as_two_and_a_thawed_part_stays_thawed",
    # Masks that Keras propagates
    "test_a_call_leaves_masks_on_its_inputs_and_nothing_on_the_layer",
    "test_a_named_mask_replaces_the_propagated_one",
    "test_a_named_query_mask_reaches_the_next_layer_of_a_functional_model",
    "test_attend_equals_a_full_call_and_reads_propagated_masks",
    # Generation, which reads the insides of Keras's layers
    *(
        f"test_it_gives_the_whole_model_s_text_and_caches_what_it_can[{case}]"
        for case in ("keras.io", "recurrent", "convolutional")
    ),
    "test_the_loop_does_no_work_on_weights_alone_and_follows_new_weights",
    "test_products_of_few_rows_equal_the_plain_ones",
    "test_a_dict_has_the_inputs_names_or_the_model_s_own_keys",
    "test_padding_that_is_generated_is_treated_as_keras_s_layer_treats_it",
    "test_cudnn_never_gets_a_mask_that_it_refuses",
    "test_a_declared_step_and_a_mechanism_of_one_s_own_are_cached",
    "test_its_shapes_are_inferred_and_it_saves_shows_maps_and_decodes",
    # The tokenizer, which is tensorflow-text's
    "test_as_a_keras_layer",
    "test_it_saves_alone_and_inside_a_model",
    "test_an_empty_string_does_not_fail_the_others_in_its_call",
]

sources = {path: path.read_text("utf-8") for path in sorted(Path("tests").rglob("test_*.py"))}
for name in FILES + FUNCTIONS:
    found = [path for path in sources if path.name == name]
    definition = f"\ndef {name.partition('[')[0]}("
    found += [f"{path}::{name}" for path, source in sources.items() if definition in source]
    if not found:
        sys.exit(f"{__file__} lists {name}, but no test has that name.")
    print(*found)
