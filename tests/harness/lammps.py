"""A small input for Debian's LAMMPS, and what that needs to run here."""

MELT = """
    lattice fcc 0.8442
    region box block 0 6 0 6 0 6
    create_box 1 box
    create_atoms 1 box
    mass 1 1.0
    velocity all create ${t} 1
    pair_style lj/cut 2.5
    pair_coeff 1 1 1.0 1.0
    fix 1 all nve
    run 100
    print "y=$(temp)"
"""
# The harness's choice of transports is for a newer Open MPI than Debian's.
ENV = {"OMPI_MCA_btl": "self,vader"}
