"""The BraTS-Reg challenge: its folders, its submission files and its scores."""
