"""Write labels.nii.gz with HD-BET or another nnU-Net v2 model, in one process and within the thread budget.

Their own commands start up to 12 workers, and HD-BET's downloads its weights.
"""

import argparse
import os
import runpy
from pathlib import Path

import torch


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("channels", nargs="+")
    parser.add_argument("--device", required=True)
    parser.add_argument("--hd-bet", action="store_true")
    parser.add_argument("--folds", nargs="+")
    options = parser.parse_args()
    runpy.run_path(str(Path(__file__).with_name("weights_only.py")))  # this directory is not on sys.path
    is_automatic = options.device == "auto"
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if is_automatic else options.device)

    # Mirroring takes 8 times as long. It is off on GPUs too, so that a subject's masks do not depend on the node.
    if options.hd_bet:
        import HD_BET.paths

        HD_BET.paths.folder_with_parameter_files = options.model  # the next import copies it
        from HD_BET.hd_bet_prediction import get_hdbet_predictor

        predictor = get_hdbet_predictor(use_tta=False, device=device)
    else:
        from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

        predictor = nnUNetPredictor(use_mirroring=False, device=device)
        predictor.initialize_from_trained_model_folder(options.model, options.folds)

    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))  # HD-BET sets it to the host's core count
    predictor.allow_tqdm = False
    predictor.dataset_json["file_ending"] = ".nii.gz"
    predictor.predict_from_files_sequential([options.channels], ["labels"])


if __name__ == "__main__":
    main()
