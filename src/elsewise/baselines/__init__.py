"""The published baselines BCD Nets and Decoder BCD, which are here for comparison."""
