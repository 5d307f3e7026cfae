/* Phi(-t) / pdf(t) = u p(2 u - 1) with u = MILLS_KNEE / (MILLS_KNEE + t); highest power of p first.
 * Written by scripts/fit_tables.py. */
#define MILLS_KNEE 4.0
#if PTPE_FLOAT
static const real MILLS[] = {
    (real)-0.00046868390167237875,
    (real)-0.002461389375004602,
    (real)0.004525303596704887,
    (real)0.037975516305715745,
    (real)0.11690776443656713,
    (real)0.24258849262124754,
    (real)0.380941906315271,
    (real)0.4733049838121011,
};
#else
static const real MILLS[] = {
    (real)-8.387739156650293e-07,
    (real)3.303565494128452e-06,
    (real)1.0464993252171871e-06,
    (real)-2.2020388908910057e-05,
    (real)-1.4651847524673008e-06,
    (real)0.000144874903359149,
    (real)8.362002902522747e-05,
    (real)-0.0010219814099485878,
    (real)-0.0021805805834641417,
    (real)0.004725114792183304,
    (real)0.03784794097517683,
    (real)0.11688524065130611,
    (real)0.2426023887070949,
    (real)0.38094272770626547,
    (real)0.473304765827166,
};
#endif
