"""Write classes.nii.gz with Atropos, from the image in the first argument, whose voxels above 0 are the mask."""

import sys

import ants

if __name__ == "__main__":
    image = ants.image_read(sys.argv[1])
    # r=0 seeds the voxel update order with a constant instead of the clock.
    classes = ants.atropos(a=image, x=image > 0, i="Kmeans[3]", m="[0.2,1x1x1]", c="[5,0]", r=0)["segmentation"]
    ants.image_write(classes.clone("unsigned char"), "classes.nii.gz")
