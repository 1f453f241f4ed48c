#!/bin/sh
# Makes an authority, one certificate for all daemons and one for a client, in this directory. Needs OpenSSL 3.
set -eu
umask 077
new="openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 825"
leaf="-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE"
$new -subj /CN=gpuprof-ca -keyout ca.key -out ca.crt -addext keyUsage=keyCertSign
$new $leaf -subj /CN=gpuprofd -keyout node.key -out node.crt -addext extendedKeyUsage=serverAuth -addext subjectAltName=DNS:gpuprofd
$new $leaf -subj /CN=admin -keyout client.key -out client.crt -addext extendedKeyUsage=clientAuth
