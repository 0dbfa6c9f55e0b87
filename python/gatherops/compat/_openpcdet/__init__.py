"""The compiled extensions of OpenPCDet. A box's z is its centre's."""
